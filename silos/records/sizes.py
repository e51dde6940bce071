"""The size of a table when a study last ran, so that a broken export is not trained on."""

from pathlib import Path

from ...core.errors import CosiloError, DataError
from ...core.record import Record
from ...core.settings import suggestion
from ...learning.method.study import Study
from ..config import SiloConfig
from .audit import AuditLog

LEAST_SHARE = 0.75  # of its earlier rows that a table must still have


class Size(Record):
    table: str
    rows: int
    found: int | None = None  # the rows that it has shrunk to


def _file(config: SiloConfig, study: str) -> Path:
    return config.home / "sizes" / f"{study}.json"


def note(config: SiloConfig, study: Study, rows: int) -> None:
    Size(table=study.table, rows=rows).write(_file(config, study.name))


def check(config: SiloConfig, study: Study, rows: int) -> None:
    if (last := Size.read(file := _file(config, study.name))) is None:
        return
    found = rows if last.table == study.table and rows < LEAST_SHARE * last.rows else None
    if found != last.found:
        last.model_copy(update={"found": found}).write(file)
    if found is not None:
        raise DataError(
            "Its table has shrunk sharply since this study last ran, so it holds back. Its "
            "operator can restore the export or, if it is right, run `cosilo silo confirm "
            f"SILO.toml {study.name}`.",
            f"Table {study.table!r} had {last.rows:,} rows, and now has {rows:,}.",
        )


def held_back(config: SiloConfig) -> dict[str, Size]:
    """By name, the studies whose table had shrunk when it was last read for them."""
    sizes = {file.stem: Size.read(file) for file in _file(config, "").parent.glob("*.json")}
    return {name: size for name, size in sizes.items() if size and size.found is not None}


def confirm(config: SiloConfig, study: str) -> Size:
    """Accept the size at which the silo last held back. Gives the record as it was."""
    waiting = held_back(config)
    if (size := waiting.get(study)) is None or size.found is None:
        hint = suggestion(study, waiting) if waiting else "there is nothing to confirm"
        raise CosiloError(f"This silo is not holding back from {study!r}; {hint}")
    facts = {"study": study, "rows": size.found, "before": size.rows}
    AuditLog(config.home).append("confirmed a smaller table", binding=True, **facts)
    Size(table=size.table, rows=size.found).write(_file(config, study))
    return size
