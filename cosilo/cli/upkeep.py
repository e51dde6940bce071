"""Commands that look after a coordinator over the years."""

import logging
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import CosiloError
from ..terminal import say, say_table
from .arguments import Address, BackupFile, default_home

app = typer.Typer()


@app.command()
def backup(file: BackupFile) -> None:
    """Write the coordinator's keys, members, runs and models to one file. It may be running."""
    from ..flows.prefect.api import PrefectServer
    from ..registry.store import Store
    from ..services.backup import back_up

    back_up(home := default_home(), file)
    say(f"Wrote {file}. It holds the hub's private key, so encrypt it.")
    for name, outside in (
        ("MLflow", Store(home.path).outside),
        ("Prefect", PrefectServer.outside()),
    ):
        if outside:
            say(f"Your own {name} server's data is not in it.")


@app.command()
def restore(file: BackupFile) -> None:
    """Restore a backup into an empty COSILO_HOME, at any path."""
    from ..services.backup import restore

    made = datetime.fromtimestamp(restore(home := default_home(), file).made)
    say(f"Restored {home.path} as it was on {made:%Y-%m-%d at %H:%M}.")
    say("Revoke again any silo or analyst that you have revoked since. Then start `cosilo up`.")


@app.command()
def prune(
    keep: Annotated[int, typer.Option(min=1, help="How many runs of each study to keep.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete old runs, with their reports and models. A model that is in use stays."""
    from ..flows.prefect.api import Prefect
    from ..flows.run.pruning import old_runs, prune
    from ..registry.store import Store
    from ..services.servers import prefect_server

    store = Store((home := default_home()).path)
    if not (runs := old_runs(home, store, keep)):
        say("There is nothing to delete.")
        return
    say_table(["study", "runs to delete"], Counter(run.name for run in runs).items())
    if not (yes or typer.confirm("Delete them for good")):
        raise CosiloError("Nothing was deleted.")
    with prefect_server(home) as server:
        prune(home, Prefect(server), store, runs)
    say(f"Deleted {len(runs)} run(s).")


@app.command()
def move(address: Address) -> None:
    """Tell the silos where the hub is going to be, so that they follow it.

    On an analyst's machine: dial the same hub at a new address.
    """
    import asyncio

    from ..analyst import remote_hub
    from ..flows.hub.control import Control
    from ..flows.hub.enrolment import Enrolment
    from ..services.servers import require_hub
    from ..silos.messages import parse_address

    async def redial() -> set[str]:
        async with Control(home.hub) as control:
            for name in (online := await control.online()):
                await control.forget(name)  # it hears the news as it connects again
            return online

    if hub := remote_hub():
        hub.move(*parse_address(address))
        say(f"The hub is at {address}, where this machine dials it from now on.")
        return
    require_hub(home := default_home())
    host, port = parse_address(address)
    (enrolment := Enrolment(home.hub)).move(host, port)
    told = asyncio.run(redial())
    say(f"Silos will try {address} whenever they cannot reach the hub here.")
    if away := [
        each.name for each in enrolment.members() if not (each.revoked or each.name in told)
    ]:
        say(f"Away, and not told yet: {', '.join(away)}.")
        say(f"If they stay away, their operators run `cosilo silo move SILO.toml {address}`.")
    say("Next, start the hub there. If that port is forwarded to another, give that as --port:")
    say(f"  cosilo up --host 0.0.0.0 --port {port} --public-address {address}")


@app.command()
def notify() -> None:
    """Send a test notice to the addresses in COSILO_NOTIFY."""
    from ..core import notices

    if notices.recipients() is None:
        raise CosiloError(f"Set {notices.VARIABLE} to one or more of Apprise's addresses.")
    logging.basicConfig(format="%(message)s")  # Apprise logs the cause of a failure
    if notices.notify("a test", "Notices reach you."):
        raise CosiloError(f"The notice could not be sent. Check {notices.VARIABLE}.")
    say("Sent.")


@app.command()
def bundle(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    extras: Annotated[
        list[str] | None, typer.Option("--with", help="Add trees, parquet, excel or an extra.")
    ] = None,
) -> None:
    """Write what a silo needs, and no more, for a machine with no internet."""
    import hashlib

    from ..bundle import write_bundle

    wheels, listed = write_bundle(folder, extras or ()), folder / "requirements.txt"
    say(f"Wrote {len(wheels)} packages, {sum(w.bytes for w in wheels) / 1e6:.0f} MB, to {folder}.")
    say(f"The SHA-256 of {listed}, which holds all the others:")
    say(f"  {hashlib.sha256(listed.read_bytes()).hexdigest()}")
    say(f"At the silo, in a new virtual environment:\n  pip install -r {listed}")
