"""A recipe's own metrics. Each is one sum over all silos' examples, divided by another."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from .recipe import Metric

_NO_RATIOS = ("loss", "auroc", "r2")


class OwnMetrics:
    def __init__(self, metrics: Mapping[str, Metric], taken: Collection[str]) -> None:
        self.metrics = metrics
        for name in metrics:
            if name in taken or name in _NO_RATIOS or not (name.isidentifier() and name.islower()):
                raise CosiloError(
                    f"The recipe's metric {name!r} needs another name: one that cosilo's own do "
                    "not have, in lower case, digits and underscores."
                )

    def zeros(self) -> Arrays:
        return {name: np.zeros(2) for name in self.metrics}

    def add(self, sums: Arrays, outputs: Any, targets: Any, array: Callable[[Any], Array]) -> None:
        for name, metric in self.metrics.items():
            if isinstance(found := metric(outputs, targets), tuple):
                sums[name] += [array(part).sum(dtype=np.float64) for part in found]
            elif (values := array(found)).ndim:
                sums[name] += [values.sum(dtype=np.float64), values.size]
            else:
                raise CosiloError(
                    f"The recipe's metric {name!r} gives one number for a batch. Return a value "
                    "for each example, or a numerator and a denominator."
                )

    def of(self, total: Arrays) -> dict[str, float]:
        return {name: float(top / bottom) for name, (top, bottom) in total.items() if bottom}
