"""Backing the coordinator up while it runs, and restoring it to any path."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from ..core.atomic import private_folder
from ..core.backup import Manifest, files_in, read_backup, require_new, write_backup
from ..core.errors import CosiloError
from ..flows.hub.enrolment import ROLES, Enrolment
from ..flows.state.home import Home
from ..flows.state.runs import all_runs

_DATABASES = ("mlflow.db", "prefect/prefect.db")
# Invitations that were used since would be good again, and checkpoints are finer than results.
_LEFT_OUT = (
    *("hub/invitations/*", "runs/*/checkpoint-*", "runs/*/totals-*", "runs/*/pins.json"),
    *("logs/*", "locks/*", "orders/*", "prefect/ui/*", "worker.json", "hub/control.json"),
    "hub/gateway.json",
    *("hub/server.pem", "*.lock", "*.partial-*", ".backup-*", *(f"{db}*" for db in _DATABASES)),
)


def back_up(home: Home, file: Path) -> None:
    require_new(file, home.path)
    with tempfile.TemporaryDirectory(dir=home.path, prefix=".backup-") as scratch:
        copies = {}  # first, so that every file which they name is there to be copied
        for name in (name for name in _DATABASES if (home.path / name).exists()):
            copies[name] = Path(scratch, Path(name).name)
            try:
                with (
                    closing(sqlite3.connect(home.path / name, timeout=60)) as live,
                    closing(sqlite3.connect(copies[name])) as copy,
                ):
                    live.backup(copy)
            except sqlite3.Error as error:
                raise CosiloError(f"{home.path / name} cannot be copied: {error}.") from None
        manifest, files = Manifest(of="coordinator"), files_in(home.path, _LEFT_OUT)
        if not (copies or home.hub.exists()):
            raise CosiloError(f"{home.path} holds nothing to back up. Check COSILO_HOME.")
        write_backup(file, manifest, copies | files)


def restore(home: Home, file: Path) -> Manifest:
    if files_in(home.path, ("locks/*", "logs/*", "ports.json")):
        raise CosiloError(
            f"{home.path} is in use. Move it aside, or set COSILO_HOME to a new folder."
        )
    with tempfile.TemporaryDirectory(dir=home.path, prefix=".backup-") as scratch:
        manifest = read_backup(file, "coordinator", (unpacked := Home(Path(scratch))).path)
        for enrolment in (Enrolment(unpacked.hub, role) for role in ROLES):
            for member in enrolment.members():
                enrolment.save(member.model_copy(update={"unsure_since": manifest.made - 1}))
        for run in (run for run in all_runs(unpacked) if run.resumable):
            if run.status in ("running", "paused", "interrupted"):
                run.stop("failed", "It had not ended when the backup was made. Run it afresh.")
            run.resumable = False
            run.save(unpacked)
        for name, path in files_in(unpacked.path, ()).items():
            private_folder((home.path / name).parent)
            path.replace(home.path / name)
    return manifest
