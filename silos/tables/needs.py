"""Which columns a study needs of a table, and which of their names are not the study's to know."""

from collections.abc import Collection

from ...core.errors import DataError
from ...learning.cells.columns import ROW, UNIT, Column
from ...learning.cells.filters import has_limits
from ...learning.method import Method, Predictor
from ..source import Source
from .request import TableRequest

_UNIT_LABEL = "The column that `unit` names in the silo's file"
PRIVATE_LABEL = "A column that the silo's file lists as `private`"


def unit_label(source: Source) -> dict[str, str]:
    return {} if source.unit is None else {source.unit: _UNIT_LABEL}


def private_columns(method: Method, source: Source) -> list[Column]:
    return method.private_columns(source.private) if isinstance(method, Predictor) else []


def champion_columns(method: Method) -> list[Column] | None:
    champion = method.champion if isinstance(method, Predictor) else None
    return champion[0].columns() if champion else None


def study_columns(method: Method) -> list[Column]:
    return method.columns() + [
        Column(name, "number" if has_limits(condition) else "text")
        for name, condition in method.analysis.where.items()
    ]


def request_for(source: Source, methods: Collection[Method], with_champions: bool) -> TableRequest:
    public, private, champions, shared = [], [], [], set()
    for method in methods:
        public += (named := study_columns(method))
        private += (own := private_columns(method, source))
        champions += champion_columns(method) or [] if with_champions else []
        shared |= {column.name for column in named} - {column.name for column in own}
    for name in shared & {ROW, UNIT}:
        raise DataError(f"The name {name!r} is reserved. Use another, with `rename` at each silo.")
    labels = {column.name: PRIVATE_LABEL for column in private} | unit_label(source)
    columns = public + private + champions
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
    )
