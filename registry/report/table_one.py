"""Table 1 as journals print it: a row a feature, and a column a group.

Every figure is made from published cells alone, and is left out if one of those is suppressed.
"""

import math
from collections.abc import Iterator
from itertools import combinations, groupby

from ...core.results import MISSING_LEVEL, SUPPRESSED, Cell, Table
from .notation import decimals, fixed, is_number, shown
from .printed import PrintedRow, PrintedTable

KEYS = ("feature", "level", "statistic", "overall")
_NO_AND_YES = (["0", "1"], ["no", "yes"], ["false", "true"])
_SKEWED = 0.2  # deviations between mean and median: Hildebrand's rule

# By level and statistic, a cell for each column.
_Cells = dict[tuple[Cell, Cell], list[Cell]]


def _together(form: str, *texts: str) -> str:
    if SUPPRESSED in texts:
        return SUPPRESSED
    return form.format(*texts) if all(texts) else texts[0]


def _of_means(means: list[Cell], deviations: list[Cell]) -> float | None:
    """Cohen's d, with the two variances averaged."""
    known = [cell for cell in (*means, *deviations) if is_number(cell)]
    if len(known) < 4 or not any(known[2:]):
        return None
    return abs(known[0] - known[1]) / math.hypot(*known[2:]) * math.sqrt(2)


def _of_levels(*groups: list[Cell]) -> float | None:
    """Yang and Dalton, "A unified approach to measuring the effect size between two groups" (SAS
    Global Forum, 2012), among the known values."""
    import numpy as np  # only now, since the terminal prints every result through this file

    if not all(all(map(is_number, counts)) and any(counts) for counts in groups):
        return None
    counts = np.array(groups, float)
    shares = counts / counts.sum(axis=1, keepdims=True)
    if not shares.prod(axis=0).any():  # the groups share no level
        return math.inf
    gap, variance = shares[0] - shares[1], (np.diag(shares.sum(axis=0)) - shares.T @ shares) / 2
    return math.sqrt(max(gap @ np.linalg.lstsq(variance, gap, rcond=1e-10)[0], 0))


def _difference(cells: _Cells, levels: list[str], groups: int) -> list[str]:
    """The largest standardised difference between two groups."""
    pairs = []
    for pair in combinations(range(groups), 2):
        if levels:
            pairs.append(_of_levels(*([cells[v, "count"][g] for v in levels] for g in pair)))
        elif (None, "mean") in cells:
            pairs.append(_of_means(*([cells[None, s][g] for g in pair] for s in ("mean", "sd"))))
    known = [pair for pair in pairs if pair is not None]
    return [fixed(max(known), 2)] if known and known == pairs else []


def _number(name: str, cells: _Cells, difference: list[str]) -> Iterator[PrintedRow]:
    statistics = [cells[None, key] for key in ("mean", "sd", "median", "q1", "q3")]
    mean, deviation, median, *_ = (column[-1] for column in statistics)
    places = max(decimals(deviation, 2), int(not is_number(deviation) or deviation < 100))
    texts = [[fixed(cell, places) for cell in column] for column in statistics]
    means = [_together("{} ({})", *each) for each in zip(*texts[:2], strict=True)]
    yield PrintedRow([f"{name}, mean (SD)", *means, *difference])
    gap = abs(mean - median) if is_number(mean) and is_number(median) else math.inf
    if any(texts[2]) and (not is_number(deviation) or gap > _SKEWED * deviation):
        medians = [_together("{} ({} to {})", *each) for each in zip(*texts[2:], strict=True)]
        yield PrintedRow(["Median (IQR)", *medians], True)


def _feature(name: str, cells: _Cells, groups: int) -> Iterator[PrintedRow]:
    def counted(level: str) -> list[str]:
        each = zip(cells[level, "count"], cells[level, "percent"], strict=True)
        return [_together("{} ({}%)", shown(count), fixed(share, 1)) for count, share in each]

    levels = [str(level) for level, statistic in cells if statistic == "percent"]
    difference = _difference(cells, levels, groups)
    if [level.lower() for level in levels] in _NO_AND_YES:
        yield PrintedRow([name, *counted(levels[1]), *difference])
    elif levels:
        yield PrintedRow([name, *[""] * (groups + 1), *difference])
        yield from (PrintedRow([level, *counted(level)], True) for level in levels)
    elif (None, "mean") in cells:
        yield from _number(name, cells, difference)
    else:
        yield PrintedRow([name, *[SUPPRESSED] * (groups + 1)])
    if any(missing := cells.get((MISSING_LEVEL, "count"), [])):
        yield PrintedRow(["Missing", *map(shown, missing)], True)


def group_sizes(table: Table) -> dict[str, Cell]:
    return {name: size for name, size in table[0].items() if name not in KEYS}


def table_one(table: Table) -> PrintedTable:
    sizes = group_sizes(table)
    columns, rows = [*sizes, "overall"], list[PrintedRow]()
    for feature, own in groupby(table[1:], lambda row: row["feature"]):
        cells = {(row["level"], row["statistic"]): [row[c] for c in columns] for row in own}
        rows += _feature(str(feature), cells, len(sizes))
    by = next(iter(sizes), "").partition("=")[0]
    levels = [name.removeprefix(f"{by}=") for name in sizes]
    speak = all(level[:1].isalpha() and level.lower() not in ("no", "yes") for level in levels)
    names = [*(levels if speak else (f"{by} {level}" for level in levels)), "All"]
    header = [f"{n}\n(n = {shown(table[0][c])})" for n, c in zip(names, columns, strict=True)]
    note = "Values are number (% of the column), unless stated. A skewed number has its median too."
    if sizes:
        which = "largest " * (len(sizes) > 2)
        note += f" SMD is the {which}standardised mean difference between two groups' known values."
    title = "Characteristics" + f", by {by}" * bool(sizes)
    return PrintedTable(
        "table_1", title, ["Characteristic", *header] + ["SMD"] * bool(sizes), rows, note
    )
