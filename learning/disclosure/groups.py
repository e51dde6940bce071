"""The groups of rows that columns and terms single out. `flags` are the 0/1 numbers."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product

import polars as pl

from ...core.errors import CosiloError
from ...core.results import MISSING_LEVEL
from ..cells.columns import Column, Feature, exactly
from ..method.rules import Group, Terms


def held_by_one(label: str) -> CosiloError:
    return CosiloError(
        f"{label} is held by one silo alone, so its results would be that silo's own. Merge it "
        "with another level, or leave the column out. To adjust a regression for the site, set "
        'site = "fixed" in [model].'
    )


def cells_of_columns(
    columns: Iterable[Column], features: Mapping[str, Feature], flags: Collection[str]
) -> dict[tuple[str, str | int], Group]:
    cells: dict[tuple[str, str | int], Group] = {}
    for column in columns:
        name, values = column.name, exactly(column.name)
        for value in (0, 1) if column.kind == "binary" or name in flags else ():
            rows = values == 1 if value else values != 1  # a competing event counts as 0
            cells[name, value] = Group(f"Value {value} of {name!r}", rows)
        levels = {level: values == code for code, level in enumerate(column.levels)}
        if name in features and features[name].missing == "level":
            levels[MISSING_LEVEL] = values.is_null()
        for level, rows in levels.items():
            cells[name, level] = Group(f"Level {level!r} of {name!r}", rows)
    return cells


def _factors(column: Column, flags: Collection[str]) -> dict[str, pl.Expr]:
    name, values = column.name, exactly(column.name)
    groups = {f"{name}={level}": values == code for code, level in enumerate(column.levels)}
    if name in flags or column.kind == "binary":
        groups = {f"{name}=0": values == 0, f"{name}=1": values != 0}
    elif not column.levels:
        groups = {f"{name} not 0": values != 0}
    return groups if column.required else groups | {f"{name}={MISSING_LEVEL}": values.is_null()}


def singled_out(
    terms: Terms, features: Mapping[str, Feature], flags: Collection[str]
) -> Iterator[Group]:
    for name in (column.name for column in terms.columns if column.kind == "number"):
        if name not in flags:  # a term that is zero in all but a few rows singles those out
            yield Group(f"The non-zero part of {name!r}", exactly(name) != 0)
        if name in features and (knots := features[name].listed_knots):
            yield Group(f"The spline of {name!r} below {knots[2]:g}", exactly(name) < knots[2])
            yield Group(f"The spline of {name!r} above {knots[-3]:g}", exactly(name) > knots[-3])
    for columns in terms.interactions:
        for factors in product(*(_factors(column, flags).items() for column in columns)):
            name = ":".join(name for name, _ in factors)
            rows = pl.all_horizontal(rows for _, rows in factors)
            yield Group(f"The interaction's cell {name!r}", rows)
