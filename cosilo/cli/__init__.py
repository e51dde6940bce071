"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import os
import signal
import sys
from typing import Annotated

import typer

from ..core.disk import in_words
from ..core.errors import CosiloError, in_full, lacks
from ..core.threads import thread_settings
from ..terminal import printable
from . import coordinator, schedule, silo, silo_upkeep, study, upkeep

app = typer.Typer(
    help="Fit one model on tables that none of their owners may share.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(study.app)
app.add_typer(coordinator.app)
app.add_typer(upkeep.app)
silo.app.add_typer(silo_upkeep.app)
app.add_typer(schedule.app, name="schedule")
app.add_typer(silo.app, name="silo")


def _version(wanted: bool) -> None:
    if wanted:
        from ..core.release import release

        print(f"cosilo {release()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    os.environ.update(thread_settings())  # before NumPy is loaded
    try:
        app()
    except CosiloError as error:
        sys.exit(printable(f"Error: {in_full(error)}"))
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {lacks(error.name)}")
    except BrokenPipeError:
        os._exit(1)
    except OSError as error:
        sys.exit(printable(f"Error: {in_words(error)}"))
