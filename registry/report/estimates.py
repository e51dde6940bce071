"""Coefficients and a treatment's effects, as the rows of a table and of its forest plot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from ...core.results import MISSING_LEVEL, Cell, Table
from .notation import estimate, fixed, is_number, p_value, shown, times_100, words
from .printed import PrintedRow, PrintedTable

if TYPE_CHECKING:
    from ...learning.cells.columns import Feature

INTERVAL = ("estimate", "ci_low", "ci_high")
BALANCE_KEYS = ("term", "smd_before", "smd_after")
EFFECT_KEYS = ("measure", "treatment", "subgroup", *INTERVAL, "p_value")


class ForestRow(NamedTuple):
    label: str
    text: str = ""  # the estimate and its interval
    p: str = ""
    values: tuple[Cell, ...] = ()  # the same as numbers; none for a heading
    indented: bool = False
    before: Cell = None  # the same without weights


@dataclass(frozen=True)
class Estimates:
    title: str
    header: tuple[str, str, str]
    measure: str
    ratio: bool
    rows: list[ForestRow]
    note: str = ""

    def table(self, source: str) -> PrintedTable:
        header = [*self.header][: 2 + any(row.p for row in self.rows)]
        rows = [PrintedRow([row.label, row.text, row.p], row.indented) for row in self.rows]
        return PrintedTable(source, self.title, header, rows, self.note)


def _p_values(tests: Table) -> dict[Cell, str]:
    return {row.get("term"): p_value(row.get("p_value")) for row in tests}


def _by_feature(
    terms: dict[str, ForestRow], features: Mapping[str, Feature], tests: Table, ratio: bool
) -> Iterator[ForestRow]:
    """A category is a heading over its levels. A spline's terms mean nothing one by one."""
    tested, null = _p_values(tests), int(ratio)
    splines = {term for term in terms if f"{term}'" in terms and not term.endswith("'")}
    splines -= {name for name, feature in features.items() if not feature.knots}
    owners = {
        f"{name}={level}": (name, level)
        for name, feature in features.items()
        for level in (*feature.levels[1:], MISSING_LEVEL)
        if feature.levels
    }
    last = None
    for term, row in terms.items():
        if term in owners:
            name, level = owners[term]
            if name != last:
                levels = features[name].levels
                yield ForestRow(name, p=tested.get(name, "") * (len(levels) > 2))
                yield ForestRow(levels[0], f"{null} (reference)", "", (null,), True)
            last = name
            yield row._replace(label=level, indented=True)
        elif term in splines:
            yield ForestRow(term, "see its curve", tested.get(term, ""))
        elif not splines & {factor.rstrip("'") for factor in (term, *term.split(":"))}:
            yield row


def coefficients(tables: Mapping[str, Table], features: Mapping[str, Feature]) -> Estimates:
    table = tables["coefficients"]
    ratio = next((key for key in table[0] if key.endswith("_ratio")), None)
    keys = (ratio, f"{ratio}_low", f"{ratio}_high") if ratio else INTERVAL
    terms = {}
    for row in table:
        value, low, high = values = tuple(row.get(key) for key in keys)
        if value is not None:  # an intercept has no ratio
            text, term = estimate(value, low, high, bool(ratio)), str(row["term"])
            terms[term] = ForestRow(term, text, p_value(row.get("p_value")), values)
    rows = list(_by_feature(terms, features, tables.get("tests", []), bool(ratio)))
    measure = words(ratio or "coefficient")
    notes = {
        "Each is adjusted for the other terms.": len(terms) > 1 + ("Intercept" in terms),
        "A number's is for a rise of one unit.": any(
            row.label in features and row.values and not row.indented for row in rows
        ),
        "A feature in an interaction is shown with its partners at 0 or their reference.": any(
            set(term.split(":")) < terms.keys() for term in terms if ":" in term
        ),
        "The P value of a heading or a spline is for all its terms together.": any(
            row.p and not row.values for row in rows
        ),
    }
    header = "Term", measure + " (95% CI)" * (keys[1] in table[0]), "P value"
    note = " ".join(note for note, holds in notes.items() if holds)
    return Estimates(f"{measure}s", header, measure, bool(ratio), rows, note)


def _effect(label: str, row: dict[str, Cell], indented: bool = False) -> ForestRow:
    measure, values = str(row["measure"]), tuple(row[key] for key in INTERVAL)
    if measure == "risk_difference":
        values = tuple(map(times_100, values))
    value, low, high = values
    text = estimate(value, low, high, measure.endswith("_ratio"))
    return ForestRow(label, text, p_value(row["p_value"]), values, indented)


def _measure(name: Cell) -> str:
    return words(str(name)) + ", % points" * (name == "risk_difference")


def _contrast(term: Cell, features: Mapping[str, Feature]) -> tuple[str, str]:
    """The treatment's column, and a title that names the two arms."""
    for name, feature in features.items():
        for level in feature.levels[1:]:
            if term == f"{name}={level}":
                return name, f"Effect of {name}, {level} against {feature.levels[0]}"
    return str(term).partition("=")[0], f"Effect of {term}"


def overall_effects(table: Table, features: Mapping[str, Feature]) -> list[Estimates]:
    """For each treatment, a row a measure."""
    found = []
    for term in dict.fromkeys(row["treatment"] for row in table):
        own = [row for row in table if row["treatment"] == term and row["subgroup"] is None]
        rows = [_effect(_measure(row["measure"]), row) for row in own]
        title = _contrast(term, features)[1]
        found.append(Estimates(title, ("Measure", "Estimate (95% CI)", "P value"), "", False, rows))
    return found


def subgroup_effects(
    tables: Mapping[str, Table], features: Mapping[str, Feature]
) -> list[Estimates]:
    """For each treatment, by the first measure. A subgroup's own P value would mislead."""
    table, tested, found = tables["effects"], _p_values(tables.get("tests", [])), []
    measure = table[0]["measure"]
    for term in (terms := dict.fromkeys(row["treatment"] for row in table if row["subgroup"])):
        (column, contrast), rows, last = _contrast(term, features), [], None
        for row in (r for r in table if (r["treatment"], r["measure"]) == (term, measure)):
            if not (group := str(row["subgroup"] or "")):
                rows.append(_effect("All", row)._replace(p=""))
                continue
            named = (name for name in features if group.startswith(f"{name}="))
            if (name := max(named, key=len, default=group.partition("=")[0])) != last:
                rows.append(ForestRow(name, p=tested.get(f"{column}:{name}", "")))
            rows.append(_effect(group.removeprefix(f"{name}="), row, True)._replace(p=""))
            last = name
        header = "Subgroup", f"{_measure(measure)} (95% CI)", "P for interaction"
        title, is_ratio = f"{contrast}, by subgroup", str(measure).endswith("_ratio")
        note = "The test of interaction is of all the arms together." * (len(terms) > 1)
        found.append(Estimates(title, header, _measure(measure), is_ratio, rows, note))
    return found


def balance(table: Table) -> Estimates:
    """Love's plot."""
    rows = []
    for row in table:
        before, after = row["smd_before"], row["smd_after"]
        text = f"{fixed(before, 2)}, {fixed(after, 2)}" if is_number(after) else shown(after)
        rows.append(ForestRow(str(row["term"]), text, "", (after, None, None), before=before))
    measure = "SMD: \N{WHITE CIRCLE} before, \N{BLACK SQUARE} after weighting"
    title = "Balance of the confounders. Dotted lines are at 0.1"
    return Estimates(title, ("Term", "Before, after", ""), measure, False, rows)


def largest(estimates: Estimates, most: int) -> Estimates:
    """The rows furthest from no effect, in their own order and without headings."""
    if len(estimates.rows) <= most:
        return estimates
    rows, heading = [], ""
    for row in estimates.rows:
        heading = heading if row.indented else row.label
        if row.values and is_number(value := row.values[0]):
            size = max(value, 1 / max(value, 1e-300)) if estimates.ratio else abs(value)
            label = f"{heading}={row.label}" if row.indented else row.label
            rows.append((size, row._replace(label=label, indented=False)))
    kept = sorted(sorted(range(len(rows)), key=lambda i: -rows[i][0])[:most])
    title = estimates.title + f": the {most} largest of {len(rows):,}" * (len(rows) > most)
    return replace(estimates, title=title, rows=[rows[i][1] for i in kept])
