"""The area under the ROC curve, from noisy counts of each class in bins of the score.

Few bins hide the order of the scores, and many add noise. So each sum's bins are the quantiles
that the last one found, and the interval allows for the order within a bin.
"""

from statistics import NormalDist

import numpy as np

from ...core.arrays import Array
from ..method.outcome import Curves, Line
from .intervals import COVERS, Estimate
from .patients import finite

_FARTHEST = 40.0  # log odds
_HIDDEN_NOISE = 0.3  # about that of an area, when a class hardly shows
FIRST_EDGES = np.array([-12, -9, -7, *np.arange(-6, 7.0), 7, 9, 12])


def binned(chances: Array, labels: Array, weights: Array, edges: Array) -> Array:
    """Negatives, then positives. The first and last bins are open, so the outer edges are idle."""
    inner = np.sort(finite(edges))[1:-1]
    odds = np.clip(np.nan_to_num(np.log(chances) - np.log1p(-chances)), -_FARTHEST, _FARTHEST)
    cells = np.searchsorted(inner, odds) + (len(inner) + 1) * (labels == 1)
    return np.bincount(cells, weights, 2 * len(inner) + 2).reshape(2, -1)


def refined(edges: Array, counts: Array, error: float) -> Array:
    """Edges with about equal shares of the two classes between them. More rows afford more."""
    held = np.maximum(counts - error, 0)
    sizes = np.maximum(held.sum(axis=1), 1)
    shares = (held / (sizes + 3 * error * len(edges) ** 0.5)[:, None]).sum(axis=0) + 1e-9
    bins = int(np.clip(3 * (sizes.min() / error) ** 0.4, 5, 400))
    below = np.concatenate([[0], np.cumsum(shares)]) / shares.sum()
    return np.asarray(np.interp(np.linspace(0.002, 0.998, bins + 1), below, edges))


def _area(shares: Array) -> float:
    return float(shares[1] @ (np.cumsum(shares[0]) - shares[0] / 2))


def _likely(value: float, noise: float) -> float:
    """The mean of the areas from 0 to 1 that noise could have turned into this one.

    So a noisy area is drawn in from the ends, and never reads as a perfect one.
    """
    seen = NormalDist(min(max(value, 0.0), 1.0), noise)
    return seen.mean + noise**2 * (seen.pdf(0) - seen.pdf(1)) / (seen.cdf(1) - seen.cdf(0))


def area(edges: Array, counts: Array, error: float) -> Estimate:
    """Negative counts stay as they are, since raising them to zero would bias it."""
    sizes, bins = counts.sum(axis=1), counts.shape[1]
    blur = error * bins**0.5
    if sizes.min() <= COVERS * blur:  # a class hardly shows, so the estimate is drawn to a half
        signal = _area(counts) - sizes.prod() / 2
        value = 0.5 + signal / np.maximum(sizes, COVERS * blur).prod()
        return Estimate(_likely(float(value), _HIDDEN_NOISE), 0.0, 1.0)
    shares = counts / sizes[:, None]
    value, middles = _area(shares), np.cumsum(shares, axis=1) - shares / 2
    # The delta method: how far one more patient in each cell would move the area.
    pulls = np.array([1 - middles[1] - value, middles[0] - value]) / (sizes - blur)[:, None]
    noise = error * float(np.linalg.norm(pulls))
    # Pairs in one bin count as ties. A bin that spans little of the scores can order few of them.
    ordered = np.minimum(0.5, 2 * np.diff(edges) / max(edges[-1] - edges[0], 1e-300))
    ordered[[0, -1]] = 0.5
    hidden = float(np.maximum(shares, 0).prod(axis=0) @ ordered)
    # Richardson's extrapolation: bins of twice the width lose four times as much.
    merged = [np.add.reduceat(shares, [0, *range(at, bins, 2)], axis=1) for at in (1, 2)]
    lost = float(np.clip((value - np.mean([_area(m) for m in merged])) / 3, -hidden, hidden))
    margin = float(np.hypot(COVERS * noise, hidden))
    value = min(max(value + lost, 0.0), 1.0)
    return Estimate(_likely(value, noise + 1e-12), value - margin, value + margin).within(0, 1)


def roc(counts: Array) -> Curves:
    above = np.cumsum(counts[:, ::-1], axis=1)
    rates = np.maximum.accumulate(np.clip(above / np.maximum(above[:, -1:], 1), 0, 1), axis=1)
    line = Line("model", *([0.0, *rate[:-1].tolist(), 1.0] for rate in rates))
    return Curves(
        "ROC, with noise", "False positive rate", "True positive rate", [line], diagonal=True
    )
