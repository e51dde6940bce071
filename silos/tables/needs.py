"""Which columns a study needs of a table, and which of their names are not the study's to know."""

from collections.abc import Collection

from ...core.errors import DataError
from ...learning.cells.columns import ROW, UNIT, Column
from ...learning.cells.derived.derivation import Derivation
from ...learning.cells.faults import OnFault
from ...learning.method import Method, Predictor
from ..source import Source
from .request import TableRequest

_UNIT_LABEL = "The column that `unit` names in the silo's file"
PRIVATE_LABEL = "A column that the silo's file lists as `private`"


def unit_label(source: Source) -> dict[str, str]:
    return {} if source.unit is None else {source.unit: _UNIT_LABEL}


def private_columns(method: Method, source: Source) -> list[Column]:
    if not isinstance(method, Predictor):
        return []
    return method.private_columns(source.private, source.measured)


def champion_columns(method: Method) -> list[Column] | None:
    """Its outcomes are read as the study has them, which may list more as negative."""
    if not isinstance(method, Predictor) or method.champion is None:
        return None
    outcomes = {column.name: column for column in method.outcomes()}
    return [outcomes.get(column.name, column) for column in method.champion[0].columns()]


def champion_derivation(method: Method) -> Derivation | None:
    if not isinstance(method, Predictor) or method.champion is None:
        return None
    analysis = method.champion[0].analysis.model_copy(update={"where": {}})
    return analysis.derivation(champion_columns(method) or [])


def champion_sources(method: Method) -> list[Column]:
    derivation = champion_derivation(method)
    return derivation.sources(champion_columns(method) or ()) if derivation else []


def request_for(
    source: Source, methods: Collection[Method], spare: list[Column], on_fault: OnFault
) -> TableRequest:
    """What to read of a table for these methods. `spare` are read too, if the table has them."""
    public, private, shared = [], [], set()
    for method in methods:
        public += (named := method.sources())
        private += (own := private_columns(method, source))
        shared |= {column.name for column in named} - {column.name for column in own}
        shared |= {column.name for column in method.derivation.leaves.values()}
    for name in shared & {ROW, UNIT}:
        raise DataError(f"The name {name!r} is reserved. Use another, with `rename` at each silo.")
    labels = {column.name: PRIVATE_LABEL for column in private} | unit_label(source)
    columns = public + private + spare
    names = dict.fromkeys([*(column.name for column in columns), *labels])
    as_written = {column.name for column in columns if column.kind != "number"} | {source.unit}
    needed = {column.name for column in public + private if not column.may_be_absent}
    return TableRequest(
        source,
        names,
        names.keys() - as_written,
        names.keys() - needed - {source.unit},
        {name: label for name, label in labels.items() if name not in shared},
        {column.name for column in private} - shared,
        public={column.name for column in public if any(m.agreed.checks for m in methods)},
        on_fault=on_fault,
    )
