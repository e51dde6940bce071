"""Backing a silo up, restoring it, and archiving its audit log."""

import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..core.atomic import private_folder, require_owner
from ..core.backup import Manifest, files_in, read_backup, require_new, write_backup
from ..core.errors import CosiloError
from .approval.approvals import DAY
from .config import SiloConfig
from .network.serve import is_serving
from .records.audit import AuditLog, Entry
from .records.journal import RunRecord, close_run, run_folder

_OWN_FILE, _STATE = "silo.toml", "state"  # in a backup
_PASSING = ("*.lock", "*.partial-*", "faults.log*", "runs/*/local-*")
_OPEN_DAYS = 30  # after which a run that never ended will not go on


def back_up(config: SiloConfig, file: Path) -> None:
    require_new(file, config.home)
    state = {f"{_STATE}/{name}": path for name, path in files_in(config.home, _PASSING).items()}
    if not state:
        raise CosiloError(f"{config.home} is empty: this silo has nothing to back up yet.")
    write_backup(file, Manifest(of="silo"), {_OWN_FILE: config.file} | state)


def _open_runs(home: Path) -> list[RunRecord]:
    return [run for run in RunRecord.survey(home / "runs", "*/run.json")[0] if not run.closed]


def restore(silo_file: Path, file: Path, accept_risk: bool) -> tuple[int, Manifest]:
    """Puts back the files that are missing, and so rolls nothing back. Gives their number."""
    require_owner(folder := silo_file.parent / ".cosilo")
    with tempfile.TemporaryDirectory(dir=private_folder(folder), prefix=".restore-") as scratch:
        manifest = read_backup(file, "silo", unpacked := Path(scratch))
        then = SiloConfig.load(unpacked / _OWN_FILE)
        config = SiloConfig.load(silo_file) if silo_file.exists() else then
        if config.name != then.name:
            raise CosiloError(f"{file} is of the silo {then.name}, and not of {config.name}.")
        home, log = folder / config.name, AuditLog(folder / config.name)
        if is_serving(home):
            raise CosiloError("Stop `cosilo silo serve` first.")
        remembers = (home / "ledger.json").exists() or (log.file.exists() and not log.has_a_cut())
        if any(t.budget for t in config.tables.values()) and not (remembers or accept_risk):
            raise CosiloError(
                "Nothing was restored: the ledger would forget all privacy spent since the backup, "
                "and it could be spent again. Put back a newer ledger.json; or lower each budget "
                "by the runs made since, and give the same command with --accept-risk."
            )
        for run in _open_runs(state := unpacked / _STATE):  # or they could go on without paying
            close_run(state, run)
        lost = files_in(state, ("audit.head",) if log.file.exists() else ())
        moves = {path: home / name for name, path in lost.items()}
        moves[unpacked / _OWN_FILE] = silo_file
        moves = {path: place for path, place in moves.items() if not place.exists()}
        for path, place in moves.items():
            private_folder(place.parent)
            path.replace(place)
    log.append("restored from a backup", made=manifest.made, files=len(moves))
    return len(moves), manifest


def archive(config: SiloConfig, file: Path) -> str | None:
    """Move the audit log's entries to a file. Gives what is wrong with their chain, if anything."""
    require_new(file, config.home)
    log, fault = AuditLog(config.home), None
    try:
        for _ in log.verified():
            pass
    except CosiloError as error:
        fault = str(error).partition(". ")[0].replace(str(log.file), str(file))
    for run in _open_runs(config.home):
        if run.started < time.time() - _OPEN_DAYS * DAY:
            close_run(config.home, run)

    @cache
    def is_open(run: str) -> bool:
        with suppress(CosiloError):
            record = RunRecord.read(run_folder(config.home, run) / "run.json")
            return record is not None and not record.closed
        return False

    def needed(entry: Entry) -> bool:
        """By the ledger, a protocol's count of refusals, or a run that can be resumed."""
        if "charge" in entry or (entry["event"] == "refused" and "protocol" in entry):
            return True
        return ("position" in entry or entry["event"] == "left a run") and is_open(entry["run"])

    log.archive(file, needed)
    return fault
