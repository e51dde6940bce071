"""Which cells of a table to hide, so that no small one can be had back by subtraction.

Complements are chosen by position and never by size, which would itself bound the hidden cells.
"""

import numpy as np

from ..method import Agreement, Array


def _nearest(chosen: Array, candidates: Array) -> int | None:
    """The candidate, not yet chosen, that stands closest to a chosen place."""
    free = np.flatnonzero(candidates & ~chosen)
    if not len(free):
        return None
    return int(free[np.abs(free[:, None] - np.flatnonzero(chosen)).min(axis=1).argmin()])


def cover(weak: Array) -> Array:
    """The groups that are shown only together: the weak ones, and one that is not."""
    covered = weak.copy()
    if weak.any() and (neighbour := _nearest(weak, ~weak)) is not None:
        covered[neighbour] = True
    return covered


def suppressed(counts: Array, whole: Array, agreed: Agreement) -> Array:
    """For patients by level and group, what to hide of them and of a last, `whole` column.

    The groups' sizes are shown. The hidden cells form a rectangle, in which a cell's bounds are
    Fréchet's: with r, c and t the sums of its row, its column and all of the rectangle, they lie
    min(r, c, t - r, t - c) apart. The rectangle grows until that is `min_cell` for each small cell.
    Once it takes in the overall column, r is unknown and the bounds are 0 and c.
    """
    small, least = agreed.small(counts), agreed.min_cell
    rows, columns = np.array(small.any(axis=1)), np.array(small.any(axis=0))
    overall = bool(agreed.small(whole).any())
    columns |= overall  # or the zeros beside a rare level would tell its patients' group
    while small.any():
        block = counts * np.outer(rows, columns)
        r, c, t = block.sum(axis=1, keepdims=True), block.sum(axis=0), block.sum()
        short = (c < least) if overall else (c < least) | (t - r < least)
        narrow = not overall and (small & ((r < least) | (t - c < least))).any()
        if (small & short).any() or rows.sum() < 2:
            row = _nearest(rows, counts[:, columns].sum(axis=1) > 0)
            if row is not None:
                rows[row] = True
                continue
            narrow = not overall
        if not narrow:
            break
        if (column := _nearest(columns, counts[rows].sum(axis=0) > 0)) is None:
            overall = True
        else:
            columns[column] = True
    return np.outer(rows, np.append(columns, overall))
