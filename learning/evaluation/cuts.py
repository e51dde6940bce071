"""The cut points between which binary scores are counted, and how they adapt to the scores.

`counts` has a column for each cell, with the non-events in its first row and the events in its
second. A model of several outcomes has such a pair of rows, and a row of cuts, for each of them.

AUROC from counts takes the rows of a cell as tied. Half the share of the pairs of an event and a
non-event that meet in a cell, its tie mass, is the most by which that cell can put AUROC wrong.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ...core.arrays import within
from ..method import Array, Arrays

CUTS = "cuts"  # their name beside a model's arrays
_CELLS = 800
_REACH = 40.0  # of a grid, in log odds or in its own spread, whichever is more
_TOLERANCE = 4e-4  # of AUROC
_FAR = 1e300  # where the outermost cells end
_TIED = 1e-14  # a cell no wider than this, relative to its scores, holds one score
_NEW_CUTS, _ALL_NEW_CUTS = 8192, 1 << 18  # the most in one sum: for an outcome, and for all
PASSES = 8  # the most sums that narrow an AUROC down; two are usual, and ties take more
_MOST_CUTS = _CELLS + PASSES * _NEW_CUTS


def _grid(center: float, spread: float) -> Array:
    """Cuts that are evenly spaced within `spread` of the center, and ever wider further out."""
    end = np.arcsinh(_REACH * max(1, 1 / spread))
    return np.asarray(center + spread * np.sinh(np.linspace(-end, end, _CELLS - 1)))


_FIRST = _grid(0, 1)


def cuts_of(model: Arrays, *outcomes: int) -> Array:
    """The cuts that came with a model. Given a number of outcomes, a row for each."""
    cuts = model.get(CUTS, _FIRST)
    within(cuts.size, _MOST_CUTS * max((1, *outcomes)))
    return np.broadcast_to(cuts, (*outcomes, cuts.shape[-1])) if outcomes else cuts.ravel()


def with_cuts(state: Arrays) -> Arrays:
    """The state's cuts alone, to go with another model."""
    return {CUTS: state.get(CUTS, _FIRST)}


def around(logit: float) -> Arrays:
    """Cuts for an untrained model, whose scores lie close to one value."""
    return {CUTS: _grid(logit, 0.1).astype(np.float32)}


def counted(logits: Array, labels: Array, cuts: Array) -> Array:
    logits = np.nan_to_num(logits)
    classes = (np.sort(logits[labels == label]) for label in (0, 1))
    cells = [np.diff(one.searchsorted(cuts), prepend=0, append=len(one)) for one in classes]
    return np.array(cells, np.int32)


def middles(cuts: Array) -> Array:
    """The log odds that stand for each cell. Beyond a grid's reach, a risk is 0 or 1 anyway."""
    ends = np.pad(np.clip(cuts.astype(np.float64), -_REACH, _REACH), 1, "edge")
    return np.asarray((ends[:-1] + ends[1:]) / 2)


def by_outcome(model: Arrays, counts: Array) -> Iterator[tuple[Array, Array]]:
    """Each outcome's cuts and counts."""
    pairs = counts.reshape(-1, 2, counts.shape[-1])
    return zip(cuts_of(model, len(pairs)), pairs, strict=True)


def following(model: Arrays, counts: Array) -> Array:
    """As many cuts again for the next round, closest where this round's two classes met."""
    grids = []
    for cuts, pair in by_outcome(model, counts):
        if pair.any():
            shares = (pair / np.maximum(pair.sum(axis=1, keepdims=True), 1)).sum(axis=0).cumsum()
            low, center, high = np.interp([0.25, 0.5, 0.75], shares[:-1] / shares[-1], cuts)
            cuts = _grid(center, float(np.clip((high - low) / 2, 1e-4, 1e30)))
        grids.append(cuts)
    return np.array(grids, np.float32).reshape(-1, _CELLS - 1)


def refined(model: Arrays, counts: Sequence[Array]) -> Array | None:
    """Cuts that divide the cells of most tie mass, or None once all the AUROCs are accurate."""
    grids, changed = [], False
    for outcomes in zip(*(by_outcome(model, each) for each in counts), strict=True):
        cuts, pairs = outcomes[0][0], np.array([pair for _, pair in outcomes], np.float64)
        most = min(_NEW_CUTS, _ALL_NEW_CUTS * 2 * pairs.shape[-1] // counts[0].size)
        new, used = _dividing(cuts, pairs, most), pairs.sum(axis=(0, 1)) > 0
        grids.append(np.unique([0.0, *cuts[used[:-1] | used[1:]], *new]))
        changed |= bool(new)
    if not changed:
        return None
    longest = max(map(len, grids))
    return np.array([np.pad(grid, (0, longest - len(grid)), "edge") for grid in grids])


def _dividing(cuts: Array, pairs: Array, most: int) -> list[float]:
    ends = np.arcsinh([-_FAR, *cuts, _FAR])  # so that scores of any size are soon reached
    shares = pairs / np.maximum(pairs.sum(axis=2, keepdims=True), 1)
    mass = shares.prod(axis=1) / 2 * (np.diff(ends) > _TIED)
    # A cell in k parts keeps about 1/k of its mass, so k goes with the root of the mass.
    roots = np.sqrt(mass[mass.sum(axis=1) > _TOLERANCE])
    parts = (roots * roots.sum(axis=1, keepdims=True)).max(axis=0, initial=0) / (_TOLERANCE / 2)
    parts = np.ceil(parts * min(1, most / max(parts.sum(), 1))).astype(np.int64)
    return [
        cut
        for cell in np.flatnonzero(parts > 1)
        for cut in np.sinh(np.linspace(ends[cell], ends[cell + 1], parts[cell] + 1)[1:-1])
    ]
