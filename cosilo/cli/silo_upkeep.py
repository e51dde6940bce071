"""`cosilo silo`: the commands that look after a silo over the years."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from ..terminal import say
from .arguments import Address, BackupFile, SiloFile, silo_config

app = typer.Typer()


@app.command()
def status(silo: SiloFile) -> None:
    """For a monitor: exit 1 if something awaits the operator, and 2 if the silo cannot work."""
    from ..silos.diagnosis import vital_signs

    signs = list(vital_signs(silo_config(silo)))
    for level, text in signs:
        say(f"{('ok', 'WAITS', 'FAULT')[level]:<7}{text}")
    raise typer.Exit(max(level for level, _ in signs))


@app.command()
def backup(silo: SiloFile, file: BackupFile) -> None:
    """Write this silo's file, keys, approvals, ledger, log and models to one file."""
    from ..silos.upkeep import back_up

    back_up(silo_config(silo), file)
    say(f"Wrote {file}. It holds private keys and patients' values, so encrypt it.")


@app.command()
def restore(
    silo: SiloFile,
    file: BackupFile,
    accept_risk: Annotated[
        bool, typer.Option("--accept-risk", help="Accept a ledger that lacks the latest runs.")
    ] = False,
) -> None:
    """Put back from a backup whatever is missing, in any folder. Nothing is overwritten."""
    from ..silos.upkeep import restore

    count, manifest = restore(silo, file, accept_risk)
    say(f"Restored {count} file(s) from {datetime.fromtimestamp(manifest.made):%Y-%m-%d at %H:%M}.")
    say(f"Reject again any study that you have withdrawn since. Next: cosilo silo check {silo}")


@app.command()
def archive(
    silo: SiloFile, file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file.")]
) -> None:
    """Move the audit log's entries to a file. The log goes on from its last hash."""
    from ..silos.upkeep import archive

    if fault := archive(silo_config(silo), file):
        say(f"{fault}.")
    say(f"Archived. To verify it: cosilo silo log {silo} --archive {file}")


@app.command()
def move(silo: SiloFile, address: Address) -> None:
    """Dial the same hub at a new address."""
    from ..silos.messages import parse_address
    from ..silos.network.membership import Membership

    Membership(silo_config(silo)).move(*parse_address(address))
    say(f"The hub is at {address}, where this silo dials it from now on.")
