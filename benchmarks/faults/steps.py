"""The named steps at which a process can be made to stop. cosilo itself has no hook for that.

A trap is a file named for a party and a step. The process that reaches that step takes the file
and stops itself, until whoever set the trap lets it go on.
"""

import inspect
import os
import pkgutil
import signal
import socket
from contextlib import suppress
from functools import wraps
from pathlib import Path

# By role and name: the function, and whether the step is before or after it.
STEPS = {
    "silo": {
        "opening the run": "silos.run.opening:Opening.admit after",
        "asked": "silos.agent:Agent.answer before",
        "trained": "silos.records.journal:Locals.save before",
        "private state saved": "silos.records.journal:Locals.save after",
        "release logged": "silos.records.audit:AuditLog._write_head before",
        "answer ready": "silos.agent:Agent.answer after",
        "keeping the model": "silos.run.models:keep before",
    },
    "hub": {
        "handing out a request": "flows.hub.mailbox:Mailbox.next after",
        "upload arriving": "flows.hub.endpoints:Hub._take_answer before",
        "upload added": "flows.hub.mailbox:Mailbox.settle before",
        "replying": "flows.hub.server:Caller._reply before",
    },
    "flow": {
        "members gathered": "flows.run.coordinator:Coordinator.begin after",
        "total journalled": "flows.state.totals:TotalsJournal.append after",
        "broadcasting": "flows.run.masked_sum:MaskedSum.gather before",
        "uploads in": "flows.run.masked_sum:MaskedSum.gather after",
        "total unmasked": "flows.run.masked_sum:MaskedSum.total after",
        "round reported": "flows.state.checkpoint:Checkpoints.save before",
        "checkpoint saved": "flows.state.checkpoint:Checkpoints.save after",
        "delivering": "flows.run.coordinator:Coordinator._deliver before",
        "delivered": "flows.run.coordinator:Coordinator._deliver after",
        "model logged": "registry.models.versions:_logged after",
        "version made": "registry.models.versions:_new_version after",
        "finished in MLflow": "registry.tracking:Tracker.finish after",
    },
}
FIRST = {"opening the run", "members gathered", "total journalled"}  # before round 1
LAST = {"keeping the model", "delivering", "delivered"}  # after the last round
LAST |= {"model logged", "version made", "finished in MLflow"}
CUT_LINK = "cut link"


def _cut_links() -> None:
    """Every TCP connection of this process, but the one that a forked run has for its output."""
    own = os.fstat(0).st_ino
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with suppress(OSError):
            link = socket.socket(fileno=descriptor)
            try:
                is_tcp = link.family == socket.AF_INET and link.getpeername()
                if is_tcp and os.fstat(descriptor).st_ino != own:
                    link.shutdown(socket.SHUT_RDWR)
            finally:
                link.detach()


def reach(traps: Path, name: str) -> None:
    with suppress(FileNotFoundError):
        cuts = (traps / name).read_text() == CUT_LINK
        (traps / name).rename(traps / "sprung" / f"{os.getpid()} {name}")
        os.kill(os.getpid(), signal.SIGSTOP)
        if cuts:
            _cut_links()


def wrap(place: str, call) -> None:
    """`call` is given the function's result, or None before it."""
    path, when = place.split()
    module, _, names = path.partition(":")
    inside, _, name = names.rpartition(".")
    owner = pkgutil.resolve_name(f"cosilo.{module}:{inside}")
    function, is_before = getattr(owner, name), when == "before"

    def plain(*arguments, **named):
        if is_before:
            call(None)
        result = function(*arguments, **named)
        if not is_before:
            call(result)
        return result

    async def awaited(*arguments, **named):
        if is_before:
            call(None)
        result = await function(*arguments, **named)
        if not is_before:
            call(result)
        return result

    wrapper = awaited if inspect.iscoroutinefunction(function) else plain
    setattr(owner, name, wraps(function)(wrapper))


def lay_steps(traps: Path, role: str, party: str) -> None:
    for step, place in STEPS[role].items():
        wrap(place, lambda _, step=step: reach(traps, f"{party}: {step}"))
    if role == "flow":
        wrap("flows.run.rounds:Rounds.next after", lambda r: reach(traps, f"round {r.number}"))
