"""What a silo remembers of a run across restarts, so that it answers each sum only in its turn.

The releases themselves are read back from the audit log, which is written before anything leaves.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from ...core.arrays import Arrays, pieces, read_arrays
from ...core.atomic import replacing
from ...core.errors import CosiloError
from ...core.record import Record
from ...privacy.identity import Violation, digest
from ..messages import Attempt, Position, Proposal
from .audit import AuditLog, Entry

MAX_REPEATS = 100
_MOST_SCALES = 3  # of one sum; whether a silo's update fits each would tell its size


class RunRecord(Record):
    run: str
    id: str  # of the proposal
    proposal: Proposal
    terms: str  # a digest of the limits and champions
    tables: str  # a digest of the rows
    started: float
    audit_offset: int
    rehearsal: bool
    charged: bool = False
    cleared: bool = False  # whether it has passed the disclosure checks
    closed: bool = False
    analyst: str | None = None  # who asked for it, if not the coordinator


def run_folder(home: Path, run: str) -> Path:
    return home / "runs" / run


class Locals:
    """A silo's private state in a run, as it stood after each sum that may yet count.

    A sum that left nothing has no file. So that a lost file is not taken for that, an empty one
    marks the sum from which each has left something.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[Position, Arrays] = {}

    def _file(self, position: Position) -> Path:
        return self._folder / "local-{}-{}-{}-{}.safetensors".format(*position.order())

    def _marks(self, position: Position) -> list[Path]:
        return [*self._folder.glob(f"local-{position.analysis}-*.first")]

    def _read(self, kept: Position) -> Arrays:
        if (file := self._file(kept)).exists():
            return read_arrays(file)[0]
        for mark in self._marks(kept):
            if tuple(map(int, mark.stem.split("-")[1:])) <= kept.order():
                raise CosiloError(
                    f"Its private state of this run ({file.name}) is lost. Start a new run."
                )
        return {}

    def load(self, kept: Position | None) -> Arrays:
        if kept is None:
            return {}
        if kept not in self._held:
            self._held[kept] = self._read(kept)
        return self._held[kept]

    def save(self, position: Position, local: Arrays, kept: Position | None) -> None:
        """Stores this sum's state and keeps that of `kept`, in case the sum goes on without it."""
        wanted = {position: local} | ({kept: self.load(kept)} if kept else {})
        spent = [
            self._file(old)
            for old, arrays in self._held.items()
            if arrays and old not in wanted and old.analysis == position.analysis
        ]
        if local:
            with replacing(self._file(position), *spent[:1]) as stream:
                stream.writelines(pieces(local, {"format": 1}))
            if not self._marks(position):
                self._file(position).with_suffix(".first").touch(0o600)
        else:
            for mark in self._marks(position):
                mark.unlink()
        for file in spent:
            file.unlink(missing_ok=True)
        self._held = wanted

    def clear(self) -> None:
        """Deletes all of it, with any file that a crash left half written."""
        for file in (*self._folder.glob("local-*"), *self._folder.glob(".partial-*")):
            file.unlink()


def close_run(home: Path, record: RunRecord) -> None:
    """Mark a run as one that cannot go on, and delete the private state that it kept for that."""
    record.closed = True
    record.write(run_folder(home, record.run) / "run.json")
    Locals(run_folder(home, record.run)).clear()


class Journal:
    def __init__(self, home: Path, record: RunRecord, clears: bool) -> None:
        """`clears` tells that the run's first procedure is a clearance."""
        self._clears, self._cleared_by = clears, ""
        self._scales: set[str] = set()  # of the last step
        self.record, self._audit = record, AuditLog(home)
        self._file = run_folder(home, record.run) / "run.json"
        self._last: tuple[int, ...] = ()
        self._state = ""
        self._members: dict[str, str] = {}  # of each part of the last step that could be read
        self._upload: tuple[list[int], list[int] | None] | None = None  # the last, and its `kept`
        self.releases = 0  # of the last step
        self.draws = 0  # of its noise
        if record.charged and self._audit.was_cut_since(record.started):
            raise CosiloError(
                "Its audit log (audit.jsonl) was cut during this run, so it cannot tell what it "
                "has sent. Start a new run."
            )
        for entry in self._audit.since(record.audit_offset):
            if entry.get("run") == record.run and "position" in entry:
                self._note(entry)

    def save(self, **changes: object) -> None:
        """Changes count only once they are on disk."""
        (changed := self.record.model_copy(update=changes)).write(self._file)
        self.record = changed

    def mark_charged(self) -> None:
        """From now on a cut in the log ends the run. An earlier one has moved its offsets back."""
        offset = min(self.record.audit_offset, self._audit.end())
        self.save(audit_offset=offset, charged=True, started=time.time())

    def _note(self, entry: Entry) -> None:
        if tuple(entry["position"]) != self._last:
            self._last, self._state = tuple(entry["position"]), entry["state"]
            self._members, self._scales, self.releases, self.draws = {}, set(), 0, 0
        self._scales.update(entry.get("scales", ()))
        self.releases += 1
        if "kept" in entry:
            self._upload = list(entry["position"]), entry["kept"] and list(entry["kept"])
        self.draws += entry.get("computed", False)
        if "members" in entry:
            self._members |= dict.fromkeys(entry["parts"], entry["members"])
            self._cleared_by = self._cleared_by or entry["members"]

    def admit(self, position: Position, state: str) -> bool:
        """Refuses a sum that is out of turn. Tells whether it repeats the last."""
        if position.order() < self._last:
            raise Violation("The coordinator asked again for an earlier round.")
        if position.order() > self._last:
            return False
        if state != self._state:
            raise Violation("The coordinator showed two different models in one round.")
        if self.releases >= MAX_REPEATS:
            raise CosiloError(f"One sum was tried {MAX_REPEATS} times. Check the network.")
        return True

    def admit_next(self, position: Position, skippable: int) -> None:
        """No check of a clearance may be skipped. A pass may end early, and another begin.

        So many of the sums just before this one are no checks.
        """
        *same_pass, phase, step = position.order()
        earlier = [(*same_pass, phase - 1 - skipped) for skipped in range(skippable + 1)]
        before = [(*same_pass, phase, step - 1)] if step else earlier
        allowed = [*before, position.order()]
        if (phase or step) and not any(self._last[: len(last)] == last for last in allowed):
            raise Violation("The coordinator skipped one of the disclosure checks.")

    def admit_kept(self, position: Position, kept: Position | None, always_included: bool) -> None:
        """`kept` picks the private state that this silo trains from, so it is no free choice."""
        allowed: list[list[int] | None] = [None]
        if self._upload and self._upload[0][0] == position.analysis:
            last, kept_then = self._upload
            if tuple(last) == position.order():
                allowed = [kept_then]
            else:
                allowed = [last] if always_included else [last, kept_then]
        if (kept and list(kept.order())) not in allowed:
            raise Violation("The coordinator misstated the last sum that included this silo.")

    def release(
        self,
        event: str,
        attempt: Attempt,
        state: str,
        members: Sequence[str] | None,
        **facts: object,
    ) -> None:
        """Record what is about to leave. `members` is given when it lets the total be read."""
        entry: Entry = {"position": attempt.position.order(), "state": state, **facts}
        repeats = self.admit(attempt.position, state)
        if attempt.exponents is not None:
            entry["scales"] = [scales := digest("scales", attempt.exponents)[:16]]
            if repeats and len(self._scales | {scales}) > _MOST_SCALES:
                raise Violation("The coordinator asked for one update at too many scales.")
        if members is not None:
            # Without scales, a sum holds the magnitudes or, if it has no float32, everything.
            parts = ["unscaled"] * (attempt.exponents is None or attempt.guessed)
            parts += ["scaled"] * (attempt.exponents is not None)
            who = digest("members", members)[:32]
            entry |= {"members": who, "silos": len(members), "parts": parts}
            before = self._members if repeats else {}
            if self._clears and attempt.position.analysis == 0:  # its passes repeat their sums
                before = dict.fromkeys(parts, self._cleared_by or who)
            if any(before.get(part, who) != who for part in parts):
                raise Violation("The coordinator asked to repeat a sum with other silos.")
        self._audit.append(
            event, binding=members is not None or "kept" in entry, run=self.record.run, **entry
        )
        self._note(entry)
