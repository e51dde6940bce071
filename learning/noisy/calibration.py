"""Moving a fitted model's intercept, so that its mean prediction is the target's mean.

Clipped gradients give less weight to a rare class or a long tail, and a model fitted by them
predicts too little of it. These sums clip nothing. A shift is made only as far as it stands out
from their noise.
"""

from collections.abc import Callable

import numpy as np

from ...core.arrays import Array, Arrays
from ..method import Method, Rows, Sum, Sums
from .magnitudes import Magnitudes
from .patients import clipped_sum
from .scorecard import Scored
from .sums import NoisySum

TrainedOn = Callable[[Arrays, Rows], Scored]
Shifted = Callable[[Arrays, Array], Arrays]

_USUAL_BIAS = 0.15  # of a mean, as a share of the mean absolute error
_USUAL_SHIFT = 0.15  # of a common class's log odds


class MeanCalibration(NoisySum):
    def __init__(
        self,
        method: Method,
        share: float,
        scored: TrainedOn,
        shifted: Shifted,
        limits: tuple[float, float],
        *,
        multiplies: bool,
    ) -> None:
        sum = Sum(self._counts, "the model's errors and predictions, in bins", name="calibrate")
        blocks = {"errors": 1.0} | ({"predictions": 0.25} if multiplies else {})
        super().__init__(method, share, sum, blocks)
        self.scored, self.shifted = scored, shifted
        self.reach = max(limits[1] - limits[0], limits[1] * multiplies)

    def _counts(self, model: Arrays, rows: Rows) -> Arrays:
        scored = self.scored(model, rows)
        values = {"errors": scored.actual - scored.predicted, "predictions": scored.predicted}
        magnitudes = Magnitudes(self.reach, 0)
        return {name: magnitudes.measure(values[name], scored.weights) for name in values}

    def run(self, model: Arrays, patients: float, known: Arrays) -> Sums[Arrays]:
        sums, errors = yield from self.estimate(model)
        magnitudes = Magnitudes(self.reach, float(known["scale"]))
        counted = {name: magnitudes.counted(sums[name], errors[name]) for name in sums}
        residuals = counted["errors"]
        (bias, noise), (size, _) = map(residuals.total, (residuals.points, abs(residuals.points)))
        doubt = (_USUAL_BIAS * size) ** 2 + max(0.0, bias**2 - (2 * noise) ** 2)
        bias *= doubt / (doubt + noise**2)
        if "predictions" not in counted:
            return self.shifted(model, np.array([bias / patients / model["target_scale"]]))
        expected = max(counted["predictions"].total(residuals.points))
        return self.shifted(model, np.log([max(1 + bias / expected, 0.1)]))


class ClassCalibration(NoisySum):
    """Newton steps in the intercepts alone, with their noisy results pooled by a Kalman filter."""

    def __init__(
        self, method: Method, share: float, scored: TrainedOn, shifted: Shifted, *, binary: bool
    ) -> None:
        reveals = "each class's count less its predicted count, and how that would change"
        sum = Sum(self._derivatives, reveals, name="calibrate", times=3)
        super().__init__(method, share, sum, {"errors": 1, "curvature": 0.25})
        self.scored, self.shifted, self.binary = scored, shifted, binary

    def _derivatives(self, model: Arrays, rows: Rows) -> Arrays:
        scored = self.scored(model, rows)
        chances = np.clip(scored.predicted, 0, 1)
        chances /= np.maximum(chances.sum(axis=1, keepdims=True), 1)
        errors = np.eye(chances.shape[1])[scored.actual.astype(np.int64)] - chances
        # A row's diag(p sum(p)) - pp' has a Frobenius norm of at most 1/2.
        products = (chances.T * scored.weights) @ chances
        curvature = 2 * (np.diag(products.sum(axis=1)) - products)
        return {"errors": clipped_sum(errors, scored.weights, 2**0.5), "curvature": curvature}

    def run(self, model: Arrays, patients: float, known: Arrays) -> Sums[Arrays]:
        doubt = None  # the covariance of the shift that is still needed
        for _ in range(self.times):
            sums, errors = yield from self.estimate(model)
            size, noise = len(sums["errors"]), errors["errors"] * 2**0.5
            centring = np.eye(size) - 1 / size
            residual = centring @ sums["errors"] * 2**0.5
            seen = centring @ (sums["curvature"] + sums["curvature"].T) @ centring / 4
            values, vectors = np.linalg.eigh(seen)
            values = np.maximum(values, errors["curvature"] * (size / 6) ** 0.5)
            curvature = (vectors * values) @ vectors.T
            if doubt is None:  # the rarer a class, the more clipping is apt to have cost it
                rarity = np.log(np.maximum(patients / size / values / 2, 1))
                beyond = np.maximum((vectors.T @ residual) ** 2 - (3 * noise) ** 2, 0) / values**2
                doubt = (vectors * ((_USUAL_SHIFT * (1 + 2 * rarity)) ** 2 + beyond)) @ vectors.T
            gain = doubt @ curvature
            gain = gain @ np.linalg.inv(curvature @ gain + noise**2 * np.eye(size))
            step = centring @ gain @ residual
            # A rare class's predicted count grows as the exponential of its shift.
            step *= np.log1p(length := np.ptp(step) + 1e-12) / length
            doubt = doubt - gain @ curvature @ doubt + 0.4 * np.outer(step, step)
            model = self.shifted(model, np.diff(step) if self.binary else step)
        return model
