"""What becomes of a rare value of a feature that a model can do without."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...core.results import MISSING_LEVEL
from ..cells.columns import Column
from ..method import Agreement, Array


def without_rare(
    columns: Sequence[Column],
    usable: Array,
    sizes: Mapping[tuple[str, str | int], int],
    agreed: Agreement,
) -> tuple[Array, Array]:
    """`usable` and `merged` of `Counts`. A rare level joins the commonest of its column."""
    usable, merged = usable.copy(), []
    for place, column in enumerate(columns):
        codes = {level: code for code, level in enumerate(column.levels)} | {MISSING_LEVEL: -1}
        cells: list[str | int] = [*codes] if column.levels else [0, 1]
        found = {cell: sizes.get((column.name, cell), 0) for cell in cells}
        if rare := [cell for cell, size in found.items() if agreed.small(size)]:
            common = max(column.levels, key=found.__getitem__, default=None)
            if common is None or found[common] < agreed.min_cell:
                usable[place] = False
            else:
                merged += [(place, codes[str(cell)], codes[common]) for cell in rare]
    return usable, np.array(merged, np.int64).reshape(-1, 3)
