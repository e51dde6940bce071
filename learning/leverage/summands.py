"""The columns whose sums an analysis publishes, in one form or another.

They follow from its columns and rules, and from what its counts have found, which the coordinator
shows to the silos as `findings`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import combinations, compress, product

import numpy as np
import polars as pl

from ...core.arrays import nested, under
from ...core.results import MISSING_LEVEL
from ..cells.columns import ROW, UNIT, Column
from ..disclosure.counts import Counting
from ..disclosure.crosstab import Tally, level_codes, levels_of
from ..features.design import Design
from ..features.follow_up import FollowUpOptions
from ..method import Array, Arrays, Method, Predictor, Rows
from ..method.rules import OwnSummands, Tabulated, Terms
from ..training.learner import Learner
from ..training.stopping import stops_early
from ..training.validation import classes_of, set_aside, share_of
from ..weighting.balance import Balance
from ..weighting.weighting import WEIGHTING, Weighting, weighting_of
from .pieces import DerivedPieces, stand_in
from .published import Role
from .summand import COUNTS, Summand


def findings(counting: Counting, tally: Tally | None) -> Arrays:
    method, columns = counting.method, counting.method.columns()
    counted = [bool(n and not method.agreed.small(n)) for n in counting.lines.unused]
    found = {
        "two_valued": np.array([column.name in counting.two_valued for column in columns], bool),
        "tested": np.array(isinstance(method, Predictor) and method.counts.test_allowed),
        # Without a filter, such counts are the same for any analyst's question.
        "unused": np.array(counted) & bool(method.analysis.where),
    }
    if method.imputes:
        found["drawn"] = np.array([column.name in counting.lines.imputed for column in columns])
    if isinstance(method, Learner) and stops_early(method):
        found["validation"] = np.array(share_of(method))
    found |= {f"knots.{name}": np.array(knots) for name, knots in method.counts.knots.items()}
    found |= nested("census", counting.census)
    if tally is None:
        return found
    means = tally.cleared & tally.measured[:, None]
    means[:, -1] &= ~means[:, :-1].all(axis=1)
    found |= {"shown_as": tally.shown_as, "zero_one": tally.zero_one, "means": means}
    for place, hidden in tally.hidden.items():
        found[f"cells.{place}"] = _independent(tally.counts[place], hidden)
        found[f"hides.{place}"] = np.array(hidden.any())
    return found


def _independent(counts: Array, hidden: Array) -> Array:
    """A feature's cells that are shown, less those that are empty or follow from the others."""
    counts = np.column_stack([counts, counts.sum(axis=1)])
    cells = ~hidden & (counts > 0)
    cells[:, -1] &= hidden[:, :-1].any(axis=1)
    whole = np.flatnonzero(~hidden[:, :-1].any(axis=0))
    cells[counts[:, whole].argmax(axis=0), whole] = False
    return np.asarray(cells)


def _table(
    rule: Tabulated, found: Arrays, frame: pl.DataFrame, pieces: DerivedPieces
) -> Iterator[Summand]:
    codes, rows = found["shown_as"][rule.codes(frame)], frame[ROW].to_numpy()
    groups: list[Array | slice] = [
        *(np.flatnonzero(codes == g) for g in range(found["shown_as"].max() + 1)),
        slice(None),
    ]
    cohorts = [rows[group] for group in groups]
    yield from (Summand(f"group {g}", Role.LEVEL, rows, codes == g) for g in range(len(groups) - 2))
    for place, cells in sorted(under("cells", found).items()):
        values = frame[(column := rule.columns[i := int(place)]).name]
        names = [*levels_of(column, found["zero_one"][i]), MISSING_LEVEL]
        levels = level_codes(values, len(names) - 1) if cells.any() else codes
        for level, g in np.argwhere(cells):
            cell = levels[groups[g]] == level
            yield Summand(f"{column.name}={names[level]}", Role.LEVEL, cohorts[g], cell)
        if not column.levels:
            numbers = values.fill_null(stand_in(values, bool(found[f"hides.{place}"]))).to_numpy()
            parts = [*pieces.added(column.name), *pieces.products([column.name], ())]
            for g in np.flatnonzero(found["means"][i]):
                yield Summand(column.name, Role.TARGET, cohorts[g], numbers[groups[g]])
                for name, role, _, own in parts:
                    role = Role.EVENT if role in COUNTS else role
                    yield Summand(name, role, cohorts[g], np.asarray(own)[groups[g]])


def _is_level(design: Design, column: Column, flags: set[str]) -> list[bool]:
    whole = bool(column.levels) or column.name in flags
    return [whole or name.endswith(MISSING_LEVEL) for name in design.names_of(column)]


def _terms(
    design: Design, found: Arrays, flags: set[str], frame: pl.DataFrame, cohort: Array
) -> Iterator[Summand]:
    each = partial(_is_level, design, flags=flags)
    are_levels = [flag for column in design.columns for flag in each(column)]
    are_levels += [all(f) for them in design.interactions for f in product(*map(each, them))]
    values = design.terms(found | {"fill": np.zeros(len(design.imputed))}, frame)
    terms = {
        name: Summand(name, Role.LEVEL if is_level else Role.NUMBER, cohort, own)
        for name, is_level, own in zip(design.names, are_levels, values, strict=True)
    }
    yield from terms.values()
    yield from _imputed(design, terms, frame, cohort)


def _imputed(
    design: Design, terms: dict[str, Summand], frame: pl.DataFrame, cohort: Array
) -> Iterator[Summand]:
    """Who lacks each feature, alone and times what it interacts with. Whatever stands in for a
    missing value, a term is then a sum of the columns here and in `terms`."""
    sides = {c.name: [terms[name] for name in design.names_of(c)] for c in design.columns}
    for name in (column.name for column in design.imputed):
        missing = frame[name].is_null().to_numpy()
        sides[name].append(Summand(f"{name}={MISSING_LEVEL}", Role.EVENT, cohort, missing))
    for columns in [[column] for column in design.imputed] + design.interactions:
        for factors in product(*(sides[column.name] for column in columns)):
            names, roles, _, values = zip(*factors, strict=True)
            if Role.EVENT in roles:
                role = Role.TARGET if Role.NUMBER in roles else Role.EVENT
                yield Summand(":".join(names), role, cohort, reduce(np.multiply, values))


def _model(
    method: Method,
    found: Arrays,
    flags: set[str],
    frame: pl.DataFrame,
    cohort: Array,
    pieces: DerivedPieces,
    weights: Array | None = None,
) -> Iterator[Summand]:
    """The terms and outcomes of a regression, or the groups and events of curves."""
    rule = next((rule for rule in method.rules() if isinstance(rule, Terms)), None)
    crossed = [[column.name for column in them] for them in rule.interactions] if rule else []
    design = Design(method, crossed)
    yield from (terms := list(_terms(design, found, flags, frame, cohort)))
    yield from (strata := list(_strata(method, frame, cohort)))
    yield from (outcomes := list(_outcomes(method, frame, cohort)))
    if rule and method.derivation.terms:
        yield from _overlaps(method, terms + strata + outcomes)
    yield from _unpacked(method, design, pieces, terms + strata + outcomes)
    # Curves count each group's events. An interaction sums a number over each level's events.
    mixed = [
        them for them in design.interactions if not all(c.levels or c.name in flags for c in them)
    ]
    parting = [column for them in mixed for column in them] if rule else design.columns
    names = {name for column in parting for name in design.names_of(column)}
    for term, outcome in product(terms, outcomes):
        if term.role == Role.LEVEL and term.name in names:
            both = np.asarray(term.values) * np.asarray(outcome.values)
            yield Summand(f"{term.name}:{outcome.name}", outcome.role, cohort, both)
    if rule and rule.weights:
        yield Summand("(weights)", Role.TARGET, cohort, rule.weights(frame))
    if rule and rule.within:
        yield from _within(terms[: len(design.names)], strata, weights)


def _unpacked(
    method: Method, design: Design, pieces: DerivedPieces, summed: list[Summand]
) -> Iterator[Summand]:
    """The pieces of a model's columns, but for those of its weights."""
    weighting = weighting_of(method)
    columns = [c for c in method.columns() if not (weighting and c == weighting.column)]
    by_name, parts = {each.name: each for each in summed}, list[Summand]()
    for them in design.interactions:
        sides = {c.name: [by_name[name] for name in design.names_of(c)] for c in them}
        parts += pieces.interacting(sides)
    products = pieces.products([column.name for column in columns], summed, parts)
    yield from (*pieces.of(columns), *parts, *products)


def _within(
    terms: list[Summand], strata: list[Summand], weights: Array | None
) -> Iterator[Summand]:
    """Each term less its mean in the silo, or in the silo's stratum, and times any weights."""
    for term in terms:
        values = np.array(term.values, np.float64)
        for rows in [np.asarray(stratum.values) for stratum in strata] or [np.isfinite(values)]:
            if len(own := values[rows]):
                own = own - own[0]  # so that a constant leaves no rounding error
                w = np.ones(len(own)) if weights is None else weights[rows]
                values[rows] = w * (own - w @ own / (w.sum() or 1))
        yield Summand("(within)", Role.WITHIN, term.cohort, values)


def _times_weights(
    plain: list[Summand], weights: Array, cohort: Array, stated: bool
) -> Iterator[Summand]:
    """Weights that are `stated` count as terms. Estimated ones are skewed and known to no reader,
    as outcomes are, so their terms are held to a term's limit only among themselves."""
    terms = []
    for name, role, _, values in [Summand("", Role.LEVEL, cohort, np.ones(len(cohort))), *plain]:
        both = Summand(f"(weighted) {name}", Role.TARGET, cohort, np.asarray(values) * weights)
        if role in (Role.LEVEL, Role.NUMBER):
            terms.append(both._replace(role=Role.NUMBER if stated else Role.WITHIN))
        if role in (Role.EVENT, Role.TARGET) or not (stated or role == Role.WITHIN):
            yield both
    yield from terms


def _weighted(
    method: Method,
    weighting: Weighting,
    found: Arrays,
    flags: set[str],
    frame: pl.DataFrame,
    cohort: Array,
    pieces: DerivedPieces,
) -> Iterator[Summand]:
    """A model's own columns, and those of its propensity model. Once the weights are `found`,
    the former times the weights too."""
    weights = weighting.weights(found, frame) if under(WEIGHTING, found) else None
    yield from (plain := list(_model(method, found, flags, frame, cohort, pieces, weights)))
    if column := weighting.column:
        yield from pieces.of([column])
        yield from pieces.products([column.name], [c for c in plain if c.role != Role.WITHIN])
    if weighting.model:
        yield from (terms := list(_terms(weighting.model.design, found, flags, frame, cohort)))
        treated = frame[weighting.treatment or ""].to_numpy() == 1
        yield from _overlaps(method, [*terms, Summand("(treated)", Role.LEVEL, cohort, treated)])
    if weights is None:
        return
    balance = Balance(weighting, Design(method) if method.fits else None, method.agreed)
    arms = balance.arms(frame) > 0
    for i, arm in enumerate(arms):
        yield Summand(f"(with weight, arm {i})", Role.LEVEL, cohort, arm & (weights > 0))
    yield from _times_weights(plain, weights, cohort, stated=not weighting.model)
    for each in plain * (not method.fits):  # curves count the events that have weight
        if each.role == Role.EVENT:
            values = np.asarray(each.values) * (weights > 0)
            yield each._replace(name=f"(with weight) {each.name}", values=values)
    for name, values in balance.tested(found, frame, weights):
        yield Summand(name, Role.TARGET, cohort, values)


def _outcomes(method: Method, frame: pl.DataFrame, cohort: Array) -> Iterator[Summand]:
    """The outcomes' columns. A time of follow-up has none, since it is only put in order."""
    for column in method.outcomes():
        values = frame[column.name].to_numpy()
        if column.kind == "binary":
            yield Summand(column.name, Role.EVENT, cohort, values == 1)
            # Without absolute risks, a model takes competing events as censoring.
            counted = not method.fits or bool(getattr(method.options, "risk_at", ()))
            for code, cause in enumerate(column.competing * counted, 2):
                yield Summand(f"{column.name}={cause}", Role.EVENT, cohort, values == code)
        elif column.levels and column.outcome:
            for code, level in enumerate(column.levels[1:], 1):
                yield Summand(f"{column.name}={level}", Role.EVENT, cohort, values == code)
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


def _extrapolated(
    method: Method, pieces: DerivedPieces, frame: pl.DataFrame, cohort: Array
) -> Iterator[Summand]:
    """A derived number could be huge in one held-out row, whose error would then be the score."""
    numbers = [c for c in method.features() if c.kind == "number"]
    derived = [column for column in numbers if column.name in method.derivation.terms]
    for column in derived:
        yield Summand(column.name, Role.TARGET, cohort, frame[column.name].fill_null(0).to_numpy())
    for piece in pieces.of(derived):
        yield piece._replace(role=Role.EVENT if piece.role == Role.LEVEL else piece.role)


def _drawn(
    method: Method, found: Arrays, flags: set[str], rows: Rows, cohort: Array
) -> Iterator[Summand]:
    """A fit sums the draws within each level and outcome class, and their mean over the
    imputations is a formula in the patient's other values."""
    frame, picking = rows.train, {column.name for column in method.derivation.picking()}
    terms = (
        t for part in method.with_parts() for t in _terms(Design(part), found, flags, frame, cohort)
    )
    summed = (*terms, *_strata(method, frame, cohort), *_outcomes(method, frame, cohort))
    groups = {"": np.ones(len(cohort), bool)} | {
        name: np.asarray(values) != 0
        for name, role, _, values in summed
        if role == Role.LEVEL
        or name in picking
        or (role == Role.EVENT and MISSING_LEVEL not in name)
    }
    for column in compress(method.columns(), found["drawn"]):
        drawn = frame[column.name].is_null().to_numpy() & rows.may_be_drawn()
        for name, members in groups.items():
            yield Summand(f"(drawn) {column.name}:{name}", Role.DRAWN, cohort, drawn & members)


def _overlaps(method: Method, summed: list[Summand]) -> Iterator[Summand]:
    """A regression sums its columns' products, and two derived ones can meet in a chosen row."""
    names = [column.name for column in method.derivation.picking()]
    patterns = [re.compile(rf"(^|:){re.escape(name)}($|[=':])") for name in names]
    owners = [any(pattern.search(each.name) for pattern in patterns) for each in summed]
    for (a, of_a), (b, of_b) in combinations(zip(summed, owners, strict=True), 2):
        if (of_a and of_b) if a.role in COUNTS and b.role in COUNTS else (of_a or of_b):
            yield a.times(b)


def summands(method: Method, found: Arrays, rows: Rows) -> Iterator[Summand]:
    """An analysis's columns of Z. Every silo has the same list, whatever its rows."""
    scored = [rows.test] if found["tested"] else []
    if "validation" in found:
        aside = set_aside(rows.train, classes_of(method), float(found["validation"]), rows.silo)
        scored.append(rows.train.filter(aside))
        rows = replace(rows, train=rows.train.filter(~aside))
    yield Summand("", Role.LEVEL, cohort := rows.train[ROW].to_numpy())
    if table := next((rule for rule in method.rules() if isinstance(rule, Tabulated)), None):
        hiding = (table.columns[int(i)] for i, hides in under("hides", found).items() if hides)
        pieces = DerivedPieces(method, rows, cohort, {c.name for c in hiding if not c.levels})
        yield from _table(table, found, rows.train, pieces)
        yield from pieces.of(method.columns())
    elif own := next((rule for rule in method.rules() if isinstance(rule, OwnSummands)), None):
        pieces, columns = DerivedPieces(method, rows, cohort), method.columns()
        each = own.columns(under("census", found), rows.train)
        yield from (Summand(name, Role(role), cohort, values) for name, role, values in each)
        yield from (terms := [Summand(n, Role(r), cohort, v) for n, r, v in own.terms(rows.train)])
        yield from pieces.of(columns)
        yield from pieces.products([column.name for column in columns], terms)
    else:
        flags = {column.name for column in compress(method.columns(), found["two_valued"])}
        given = found, flags, rows.train, cohort, DerivedPieces(method, rows, cohort)
        weighting = weighting_of(method)
        yield from _weighted(method, weighting, *given) if weighting else _model(method, *given)
        if "drawn" in found:
            yield from _drawn(method, found, flags, rows, cohort)
    for frame in scored:
        yield Summand("", Role.LEVEL, cohort := frame[ROW].to_numpy())
        yield from _outcomes(method, frame, cohort)
        yield from (pieces := DerivedPieces(method, rows, cohort)).of(method.outcomes())
        yield from _extrapolated(method, pieces, frame, cohort)
    for line in np.flatnonzero(found["unused"]).tolist():
        yield Summand("", Role.FLOW, rows.unused[line].arg_true().to_numpy())


def outline(method: Method, found: Arrays) -> list[Summand]:
    """At the coordinator, the `summands` of no rows."""
    kinds = {c.name: pl.Int32 if c.levels else pl.Float64 for c in method.columns()}
    frame = pl.DataFrame(schema=kinds | {ROW: pl.Int64, UNIT: pl.Int64})
    unused = [pl.Series(dtype=pl.Boolean)] * len(found["unused"])
    pieces = [np.zeros(0)] * len(method.derivation.pieces)
    return list(summands(method, found, Rows("", frame, frame, unused=unused, pieces=pieces)))
