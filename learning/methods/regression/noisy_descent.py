"""Fitting a linear, logistic or Poisson model by noisy gradient steps on all rows.

Abadi et al., "Deep Learning with Differential Privacy" (CCS 2016), without sampling. Where the rows
can afford it, a noisy curvature matrix shapes the steps: Ganesh et al., "Faster Differentially
Private Convex Optimization via Second-Order Methods" (NeurIPS 2023).

A row's gradient is its residual times its terms, and the two are bounded apart. Shortening the
terms only reweights rows, so it brings no bias. Both bounds widen as rows and epsilon grow, and
the fit tends to the exact one. That on residuals also widens for a long tail.
"""

import math
from collections.abc import Callable

import numpy as np

from ...features.products import gram
from ...features.scaling import scaling_key
from ...method import Array, Arrays, Rows, Sums
from ...noisy.bounds import Bounds
from ...noisy.fit import GradientSteps
from ...noisy.patients import finite, in_blocks, norms, row_weights
from ...noisy.scaling import Spread
from ...noisy.sums import Noisy
from .glm import Glm
from .objective import NullModel
from .solving import objective_of

_CURVATURE_SHARE, _SLOPE_SHARE = 0.15, 0.03
_STRIDE = 0.7  # of a Newton step, since clipping understates the curvature
_PRIOR = 3.0  # a generous norm for the scaled coefficients


class NoisyDescent(GradientSteps):
    reveals = "the sum of the patients' clipped gradients and curvatures"
    rounds, steps, burn_in = 10, 40, 0.25

    def __init__(
        self, method: Glm, share: float, bounds: Bounds, null: Callable[[Spread], NullModel]
    ) -> None:
        super().__init__(method, share)
        self.method, self.bounds, self.null, self.size = method, bounds, null, len(method.names)

    def run(self, model: Arrays, patients: float, spread: Spread) -> Sums[Arrays]:
        method, rows, error = self.method, patients, self.sum.error
        self.objective = objective = objective_of(method, model, rows, self.null(spread))
        assert method.analysis.privacy is not None
        state, clip = objective.at(objective.start), method.analysis.privacy.clip
        # Patients for each term, in standard deviations of the whole fit's noise. The constants
        # below trade bias against noise; scores change little when any is halved or doubled.
        signal = rows * math.sqrt(self.sum.times) / (error * self.size)
        reach = spread.radius * max(1.0, (signal / 100) ** 0.25)
        spreads = max(0.5, (signal / 6) ** 0.35)  # of the target, that a residual may span
        low, high = self.bounds.limits.get(method.target, (0, 1))
        whole = error / math.sqrt(self.sum.times)
        widest = spread.residual_bound(min(high - low, spreads * spread.deviations[0]), whole)
        residual = clip / reach if clip else widest / float(state.get("target_scale", 1))
        if spread.tail and spreads > 2 and not clip:
            # A normal residual's mean size is 0.8 standard deviations.
            usual = 0.8 * spread.deviations[0] / widest
            state |= {"usual_slope": np.array(usual), "_widest": np.array(residual)}
        height = 1.7 * objective.curvature * reach**2  # the most that a row adds to the curvature
        blur = error * height * math.sqrt(2 * self.size / _CURVATURE_SHARE) / rows
        limits = [reach, residual, height if blur < 1.5 * objective.curvature else 0]
        return self(state | {"limits": np.array(limits), "_rare": np.append(False, spread.rare)})

    def end(self, state: Arrays) -> Arrays:
        model = super().end(state)
        return model | {"weights": np.where(state["_rare"], 0.0, model["weights"])}

    def blocks(self, state: Arrays) -> dict[str, float]:
        blocks = {"curvature": _CURVATURE_SHARE} if state["limits"][2] > 0 else {}
        if "usual_slope" in state:
            blocks["slope"] = _SLOPE_SHARE
        return blocks | {"gradient": 1 - sum(blocks.values())}

    def _prepared(self, state: Arrays, rows: Rows) -> tuple[Array, ...]:
        made = self.method.likelihood(
            state, self.bounds.applied(rows.train, self.method.design.columns)
        )
        x = np.clip(finite(made.x), -1e100, 1e100)
        return x, made.y, np.broadcast_to(made.offset, len(x)), norms(x), row_weights(rows.train)

    def measure(self, state: Arrays, rows: Rows) -> Arrays:
        prepared = rows.remember(scaling_key(self, state), lambda: self._prepared(state, rows))
        reach, residual, height = np.clip(finite(state["limits"].astype(np.float64)), 1e-50, 1e50)

        def of(block: slice) -> Arrays:
            x, y, offset, lengths, weights = (array[block] for array in prepared)
            pieces = self.method.family.pieces(x @ state["weights"] + offset, y)
            shortened = 1 / np.maximum(lengths, reach)
            slopes = np.clip(finite(pieces.slope / residual), -1, 1)
            sums = {"gradient": (weights * shortened * slopes) @ x, "slope": weights @ abs(slopes)}
            if "curvature" in self.blocks(state):
                heights = np.maximum(finite(pieces.curvature * shortened * reach / height), 0)
                heights = weights * np.minimum(heights, lengths**-2.0)  # finite, by the intercept
                sums["curvature"] = gram(x, heights)
            return sums

        return in_blocks(rows.train.height, of)

    def moved(self, state: Arrays, noisy: Noisy, step: int) -> Arrays:
        (sums, errors), rows = noisy, self.objective.rows
        reach, residual, height = state["limits"]
        penalty, unit = self.objective.penalty, reach * residual / rows
        gradient = sums["gradient"] * unit + penalty * state["weights"]
        # Damping ends the descent early in directions where the data say less than the noise.
        damping = math.sqrt(self.sum.times * self.size) * errors["gradient"] * unit / _PRIOR
        found: Arrays = {}
        if "curvature" in sums:
            news = 2 / (step + 2)
            seen = (sums["curvature"] + sums["curvature"].T) * (height / rows / 2)
            found["_curvature"] = (1 - news) * state.get("_curvature", 0) + news * seen
            blur = errors["curvature"] * height / rows * math.sqrt(2 * self.size * news)
            values, vectors = np.linalg.eigh(found["_curvature"])
            values = np.maximum(values, 0) / _STRIDE + max(damping, blur)
            change = np.linalg.solve((vectors * values) @ vectors.T + np.diag(penalty), gradient)
        else:
            change = gradient / (self.objective.curvature / _STRIDE + damping + penalty)
        if "slope" in sums:
            # A model's residuals can be far smaller than its target, so their bound follows
            # them down: Andrew et al., "Differentially Private Learning with Adaptive Clipping".
            size = (sums["slope"] + errors["slope"]) / rows / state["usual_slope"]
            residual = min(state["_widest"], residual * np.clip(size, 0.25, 4) ** 0.4)
            found["limits"] = np.array([reach, residual, height])
        change /= max(1.0, float(np.linalg.norm(change)))
        return found | {"weights": state["weights"] - change}
