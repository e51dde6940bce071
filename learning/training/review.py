"""A round's metrics, from the scores that its sum carried under "train" and "test"."""

import numpy as np

from ...core.arrays import Arrays, nested, under
from ..evaluation.predictor import prefixed
from ..method.interface import Predictor
from .stopping import watched


def reviewed(method: Predictor, state: Arrays, total: Arrays, age: int) -> Arrays:
    """Entries to add to the state, for `progress_of` and early stopping."""
    metrics: dict[str, float] = {}
    for split in ("train", "test"):
        if sums := under(split, total):
            metrics |= prefixed(split, method.metrics(sums))
    scores = nested("_progress", {name: np.array(value) for name, value in metrics.items()})
    return scores | watched(method, state, metrics, age)


def progress_of(state: Arrays) -> dict[str, float]:
    return {name: float(value) for name, value in under("_progress", state).items()}
