"""`cosilo schedule`: studies that run unattended."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from ..core.errors import CosiloError
from ..terminal import say, say_table
from .arguments import Silos, StudyFile, StudyName, default_home, name_of

if TYPE_CHECKING:
    from ..flows.prefect.schedules import Schedules

app = typer.Typer(help="Run studies unattended.", no_args_is_help=True)


@contextmanager
def _schedules() -> Iterator["Schedules"]:
    from ..flows.prefect.api import Prefect
    from ..flows.prefect.schedules import Schedules
    from ..services.servers import prefect_server

    home = default_home()
    with prefect_server(home) as server:
        yield Schedules(home, Prefect(server))


@app.command()
def add(study: StudyFile, silos: Silos = None) -> None:
    """Schedule a study as its [schedule] says. After changing the file, add it again."""
    from ..services.readiness import readiness
    from ..services.rehearsal import silos_in
    from ..services.servers import is_up
    from ..studies import load_study

    home, loaded = default_home(), load_study(study)
    if loaded.schedule is None:
        raise CosiloError(f'{study} has no [schedule]. Add one, with cron = "0 2 * * 1" say.')
    if silos:
        silos_in(silos, loaded)
    elif is_up(home):  # so that operators can approve before the first run
        for name, silo in readiness(home, loaded, None, inspect=False).silos.items():
            if silo.status != "ready":
                say(f"Silo {name} is not ready. {silo.reason}")
    with _schedules() as schedules:
        schedules.add(loaded, silos.absolute() if silos else None)
    say(f"Scheduled {loaded.name}." + ("" if is_up(home) else " It runs while `cosilo up` does."))


@app.command(name="list")
def list_() -> None:
    """Show each schedule and its next run."""
    with _schedules() as schedules:
        listed = schedules.listed()
    rows = [
        (
            entry.name,
            entry.rule,
            entry.status + " in Prefect" * (entry.status == "deleted"),
            entry.next_run and f"{entry.next_run.astimezone():%Y-%m-%d %H:%M:%S %Z}",
            entry.silos_folder or "the hub's",
        )
        for entry in listed
    ]
    if rows:
        say_table(["study", "schedule", "status", "next run", "silos"], rows)
    else:
        say("Nothing is scheduled.")


@app.command()
def pause(study: StudyName) -> None:
    """Start no more runs of a study until it is resumed."""
    with _schedules() as schedules:
        schedules.pause(name := name_of(study))
    say(f"Paused {name}.")


@app.command()
def resume(study: StudyName) -> None:
    """Let a paused schedule go on."""
    with _schedules() as schedules:
        schedules.resume(name := name_of(study))
    say(f"Resumed {name}.")


@app.command()
def remove(study: StudyName) -> None:
    """Remove a schedule. Its runs and models stay."""
    with _schedules() as schedules:
        schedules.remove(name := name_of(study))
    say(f"Removed the schedule of {name}.")
