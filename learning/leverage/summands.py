"""The columns whose sums an analysis publishes, in one form or another.

They follow from its columns and rules, and from what its counts have found, which the coordinator
shows to the silos as `findings`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import polars as pl

from ...core.arrays import nested, under
from ..cells.columns import MISSING_LEVEL, ROW, UNIT, Column
from ..disclosure.counts import Counting
from ..disclosure.crosstab import Tally, level_codes, levels_of
from ..features.design import Design
from ..features.follow_up import FollowUpOptions
from ..method import Array, Arrays, Method, Predictor, Rows
from ..method.rules import Tabulated, Terms
from ..training.learner import Learner
from ..training.stopping import stops_early
from ..training.validation import classes_of, set_aside, share_of
from .published import Role


class Summand(NamedTuple):
    name: str  # of the values, which other cohorts may share
    role: Role
    cohort: Array  # rows of the table
    values: Array | None = None  # in those rows; by default 1


def findings(counting: Counting, tally: Tally | None) -> Arrays:
    method, columns = counting.method, counting.method.columns()
    counted = [bool(n and not method.agreed.small(n)) for n in counting.lines.unused]
    found = {
        "two_valued": np.array([column.name in counting.two_valued for column in columns], bool),
        "few_missing": np.array([column.name in counting.few_missing for column in columns], bool),
        "tested": np.array(isinstance(method, Predictor) and method.counts.test_allowed),
        # Without a filter, such counts are the same for any analyst's question.
        "unused": np.array(counted) & bool(method.analysis.where),
    }
    if isinstance(method, Learner) and stops_early(method):
        found["validation"] = np.array(share_of(method))
    if tally is None:
        return found
    found |= {"shown_as": tally.shown_as, "zero_one": tally.zero_one}
    return (
        found | {"means": tally.cleared & tally.measured[:, None]} | nested("hidden", tally.hidden)
    )


def _stand_in(values: pl.Series, few_missing: bool) -> float:
    """For a missing number. A few must not stand out, since their count is never shown."""
    return float(np.mean(values.drop_nulls().to_numpy())) if few_missing and values.count() else 0.0


def _table(rule: Tabulated, found: Arrays, frame: pl.DataFrame) -> Iterator[Summand]:
    codes, rows = found["shown_as"][rule.codes(frame)], frame[ROW].to_numpy()
    groups: list[Array | slice] = [
        *(np.flatnonzero(codes == g) for g in range(found["shown_as"].max() + 1)),
        slice(None),
    ]
    cohorts = [rows[group] for group in groups]
    yield from (Summand(f"group {g}", Role.LEVEL, rows, codes == g) for g in range(len(groups) - 1))
    for place, hidden in sorted(under("hidden", found).items()):
        values = frame[(column := rule.columns[i := int(place)]).name]
        names = [*levels_of(column, found["zero_one"][i]), MISSING_LEVEL]
        levels = level_codes(values, len(names) - 1)
        for level, g in np.argwhere(~hidden):
            cell = levels[groups[g]] == level
            yield Summand(f"{column.name}={names[level]}", Role.LEVEL, cohorts[g], cell)
        if not column.levels:
            numbers = values.fill_null(_stand_in(values, bool(hidden.any()))).to_numpy()
            for g in np.flatnonzero(found["means"][i]):
                yield Summand(column.name, Role.NUMBER, cohorts[g], numbers[groups[g]])


def _terms(
    design: Design, flags: set[str], few: set[str], frame: pl.DataFrame, cohort: Array
) -> Iterator[Summand]:
    def counted(column: Column) -> list[bool]:
        whole = bool(column.levels) or column.name in flags - few
        return [whole or name.endswith(MISSING_LEVEL) for name in design.names_of(column)]

    are_levels = [flag for column in design.columns for flag in counted(column)]
    are_levels += [all(f) for them in design.interactions for f in product(*map(counted, them))]
    fills = np.array([_stand_in(frame[c.name], c.name in few) for c in design.imputed])
    terms = design.terms({"fill": fills}, frame)
    for name, is_level, values in zip(design.names, are_levels, terms, strict=True):
        yield Summand(name, Role.LEVEL if is_level else Role.NUMBER, cohort, values)
    for column in design.imputed:
        if column.name not in few:
            missing = frame[column.name].is_null().to_numpy()
            yield Summand(f"{column.name}={MISSING_LEVEL}", Role.LEVEL, cohort, missing)


def _outcomes(method: Method, frame: pl.DataFrame, cohort: Array) -> Iterator[Summand]:
    """Times are put in order, and never added up."""
    for column in method.outcomes():
        values = frame[column.name].to_numpy()
        if column.kind == "binary":
            yield Summand(column.name, Role.EVENT, cohort, values == 1)
            # A model takes competing events as censoring, and a curve counts them.
            for code, cause in enumerate(column.competing * (not method.fits), 2):
                yield Summand(f"{column.name}={cause}", Role.EVENT, cohort, values == code)
        elif not isinstance(method.options, FollowUpOptions):
            yield Summand(column.name, Role.TARGET, cohort, values)


def _strata(method: Method, frame: pl.DataFrame, cohort: Array) -> Iterator[Summand]:
    """A Cox model compares patients within each combination of these columns' levels."""
    columns = [column for column in method.outcomes() if column.levels and not column.outcome]
    for cell in product(*(enumerate(column.levels) for column in columns)) if columns else ():
        pairs = list(zip(columns, cell, strict=True))
        name = ":".join(f"{column.name}={level}" for column, (_, level) in pairs)
        within = [frame[column.name].to_numpy() == code for column, (code, _) in pairs]
        yield Summand(name, Role.LEVEL, cohort, np.logical_and.reduce(within))


def _pieces(method: Method, rows: Rows, cohort: Array, of: list[Column]) -> Iterator[Summand]:
    """Of derived columns. Only a condition of a feature is held to the limit of a term."""
    for i, (column, term) in enumerate(method.derivation.pieces):
        if column.name not in (each.name for each in of):
            continue
        own = pl.Series(rows.pieces[i][cohort], nan_to_null=True)
        role = Role.TARGET if term.kind != "flag" else Role.EVENT if column.outcome else Role.LEVEL
        own = own.fill_null(_stand_in(own, True))
        yield Summand(f"{column.name}, piece {i}", role, cohort, own.to_numpy())


def _overlaps(method: Method, summed: list[Summand]) -> Iterator[Summand]:
    """A regression sums its columns' products, and two derived ones can meet in a chosen row."""
    names = [column.name for column in method.derivation.picking()]
    owners = [{name for name in names if name in each.name} for each in summed]
    for (a, of_a), (b, of_b) in combinations(zip(summed, owners, strict=True), 2):
        is_count = {a.role, b.role} <= {Role.LEVEL, Role.EVENT}
        if (of_a and of_b) if is_count else (of_a or of_b):
            both = np.asarray(a.values) * np.asarray(b.values)
            role = Role.EVENT if is_count else Role.TARGET
            yield Summand(f"{a.name}:{b.name}", role, a.cohort, both)


def _named(columns: Sequence[Column], flags: Array) -> set[str]:
    return {column.name for column, flag in zip(columns, flags, strict=True) if flag}


def summands(method: Method, found: Arrays, rows: Rows) -> Iterator[Summand]:
    """The same list at every silo, whatever its rows."""
    scored = [rows.test] if found["tested"] else []
    if "validation" in found:
        aside = set_aside(rows.train, classes_of(method), float(found["validation"]), rows.silo)
        scored.append(rows.train.filter(aside))
        rows = replace(rows, train=rows.train.filter(~aside))
    rules, cohort = method.rules(), rows.train[ROW].to_numpy()
    yield Summand("", Role.LEVEL, cohort)
    for rule in (rule for rule in rules if isinstance(rule, Tabulated)):
        yield from _table(rule, found, rows.train)
        break
    else:
        crossed = [rule.interactions for rule in rules if isinstance(rule, Terms)]
        design = Design(method, [[c.name for c in them] for them in next(iter(crossed), ())])
        flags, few = (_named(method.columns(), found[key]) for key in ("two_valued", "few_missing"))
        yield from (terms := list(_terms(design, flags, few, rows.train, cohort)))
        yield from (strata := list(_strata(method, rows.train, cohort)))
        yield from (outcomes := list(_outcomes(method, rows.train, cohort)))
        for term, event in product(terms if not crossed else (), outcomes):  # each group's events
            both = np.logical_and(np.asarray(term.values), np.asarray(event.values))
            yield Summand(f"{term.name}:{event.name}", Role.EVENT, cohort, both)
        if crossed and method.derivation.terms:
            yield from _overlaps(method, terms + strata + outcomes)
    yield from _pieces(method, rows, cohort, method.columns())
    for frame in scored:
        yield Summand("", Role.LEVEL, cohort := frame[ROW].to_numpy())
        yield from _outcomes(method, frame, cohort)
        yield from _pieces(method, rows, cohort, method.outcomes())
    for line in np.flatnonzero(found["unused"]).tolist():
        yield Summand("", Role.FLOW, rows.unused[line].arg_true().to_numpy())


def outline(method: Method, found: Arrays) -> list[Summand]:
    """At the coordinator, the `summands` of no rows."""
    kinds = {c.name: pl.Int32 if c.levels else pl.Float64 for c in method.columns()}
    frame = pl.DataFrame(schema=kinds | {ROW: pl.Int64, UNIT: pl.Int64})
    unused = [pl.Series(dtype=pl.Boolean)] * len(found["unused"])
    pieces = [np.zeros(0)] * len(method.derivation.pieces)
    return list(summands(method, found, Rows("", frame, frame, unused=unused, pieces=pieces)))
