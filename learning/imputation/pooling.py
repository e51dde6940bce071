"""One result from those of all the imputations. A single one stays as it is."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, mode
from typing import cast

import numpy as np

from ...core.results import Cell, Table
from ..method import Fit, Outcome
from .rubin import chi2_test, pooled_chi2


def _cell(cells: list[Cell]) -> Cell:
    """The mean, unless any is suppressed or unknown."""
    others = [cell for cell in cells if not isinstance(cell, int | float)]
    if others or len(set(cells)) == 1:
        return (others or cells)[0]
    mean = fmean(cast(list[float], cells))
    return round(mean) if isinstance(cells[0], int) else mean


def _row(rows: Sequence[dict[str, Cell]]) -> dict[str, Cell]:
    row = {key: _cell([own[key] for own in rows]) for key in rows[0]}
    if "chi2" not in row or row["p_value"] is None or len(rows) == 1:
        return row
    df = cast(int, row["df"])
    chi2, freedom = pooled_chi2(np.array([own["chi2"] for own in rows]), df)
    return row | chi2_test(chi2, df, freedom)


def pooled_table(tables: Sequence[Table]) -> Table:
    """One table from each imputation's. Tests are combined by D2, and other numbers averaged."""
    size = mode(map(len, tables))
    return [*map(_row, zip(*(table for table in tables if len(table) == size), strict=True))]


def _notes(each: Sequence[Outcome]) -> list[str]:
    """The notes that at least half of the imputations have, whatever the numbers in them."""
    kinds = [{re.sub(r"[\d,]", "", note): note for note in own.notes} for own in each]
    times = Counter(kind for own in kinds for kind in own)
    said = {kind: note for own in kinds for kind, note in own.items()}
    return [note for kind, note in said.items() if 2 * times[kind] >= len(each)]


def pooled_fit(fits: Sequence[Fit]) -> Fit:
    """One fit from each imputation's. Their models have one scaling, and so can be averaged."""
    if len(fits) == 1:
        return fits[0]
    each, model = [fit.outcome for fit in fits], dict(fits[0].model)
    for name, first in model.items():
        if first.dtype.kind == "f":
            model[name] = np.asarray(first + np.mean([f.model[name] - first for f in fits], axis=0))
    names = Counter(name for own in each for name in own.tables)
    tables = {
        name: pooled_table([own.tables[name] for own in each if name in own.tables])
        for name, times in names.items()
        if 2 * times > len(each)
    }
    metrics = {n: fmean(own.metrics[n] for own in each) for n in each[0].metrics if n != "theta"}
    metrics |= {"theta": 1 / metrics["alpha"]} if metrics.get("alpha") else {}
    return Fit(replace(each[0], metrics=metrics, tables=tables, notes=_notes(each)), model)
