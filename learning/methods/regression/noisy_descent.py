"""Fitting a linear, logistic or Poisson model by noisy gradient steps on all rows.

Abadi et al., "Deep Learning with Differential Privacy" (CCS 2016), without sampling. Where the rows
can afford it, a noisy curvature matrix shapes the steps: Ganesh et al., "Faster Differentially
Private Convex Optimization via Second-Order Methods" (NeurIPS 2023).

A row's gradient is its residual times its terms, and the two are bounded apart. Shortening the
terms only reweights rows, so it brings no bias. Both bounds widen as rows and epsilon grow, and
the fit tends to the exact one.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from ....core.arrays import Array, Arrays
from ...features.scaling import scaling
from ...method.sums import Rows
from ...noisy.patients import finite, in_blocks, norms, row_weights
from ...noisy.predictor import paced
from ...noisy.sums import NoisyPhase
from .likelihood import gram

if TYPE_CHECKING:
    from .private import PrivateGlm

ROUNDS, STEPS = 10, 40
_CURVATURE_SHARE, _SLOPE_SHARE = 0.15, 0.03
_BURN_IN = 0.25  # the share of the steps that the final average leaves out
_PACE = 0.7  # of a Newton step, since clipping understates the curvature
_PRIOR = 3.0  # a generous norm for the scaled coefficients


class NoisyDescent(NoisyPhase):
    name = "fit"
    trains = True
    reveals = "the sum of the patients' clipped gradients and curvatures, with noise"

    def __init__(self, method: "PrivateGlm", share: float) -> None:
        steps, each = paced(method.training.rounds or ROUNDS, STEPS)
        super().__init__(method, share, steps, "train")
        self.method, self.steps_per_round, self.size = method, each, len(method.names)

    def begin(self, state: Arrays) -> Arrays:
        method, rows, radius = self.method, float(state["rows"]), float(state["radius"])
        state = state | method.target_scaling(state)
        # Patients for each term, in standard deviations of the whole fit's noise. The constants
        # below trade bias against noise; scores change little when any is halved or doubled.
        signal = rows * math.sqrt(self.steps) / (self.error * self.size)
        reach = radius * max(1.0, (signal / 100) ** 0.25)
        spreads, clip = max(0.5, (signal / 6) ** 0.35), method.privacy.clip
        residual = clip / reach if clip else method.residual_bound(state, spreads)
        if method.has_dispersion and spreads > 2 and not clip:
            # A normal residual's mean size is 0.8 standard deviations.
            state = state | {"usual_slope": np.array(0.8 / spreads), "_widest": np.array(residual)}
        typical = method.typical_curvature(state)
        height = 1.7 * typical * reach**2  # the most that a row adds to the curvature matrix
        blur = self.error * height * math.sqrt(2 * self.size / _CURVATURE_SHARE) / rows
        limits = [reach, residual, height if blur < 1.5 * typical else 0]
        return state | method.initial(state) | {"limits": np.array(limits)}

    def blocks(self, state: Arrays) -> dict[str, float]:
        blocks = {"curvature": _CURVATURE_SHARE} if state["limits"][2] > 0 else {}
        if "usual_slope" in state:
            blocks["slope"] = _SLOPE_SHARE
        return blocks | {"gradient": 1 - sum(blocks.values())}

    def _prepared(self, state: Arrays, rows: Rows) -> tuple[Array, ...]:
        made = self.method.likelihood(state, self.method.bounds.applied(rows.train))
        x = np.clip(finite(made.x), -1e100, 1e100)
        return x, made.y, np.broadcast_to(made.offset, len(x)), norms(x), row_weights(rows.train)

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        key = (id(self.method), *(array.tobytes() for array in scaling(state).values()))
        prepared = rows.remember(key, lambda: self._prepared(state, rows))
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

        return in_blocks(rows.train.height, of), local

    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        method, step, rows = self.method, int(state["step"]), float(state["rows"])
        reach, residual, height = state["limits"]
        penalty, unit = method.penalty(state), reach * residual / rows
        gradient = sums["gradient"] * unit + penalty * state["weights"]
        # Damping ends the descent early in directions where the data say less than the noise.
        damping = math.sqrt(self.steps * self.size) * errors["gradient"] * unit / _PRIOR
        found: Arrays = {}
        if "curvature" in sums:
            news = 2 / (step + 2)
            seen = (sums["curvature"] + sums["curvature"].T) * (height / rows / 2)
            found["_curvature"] = (1 - news) * state.get("_curvature", 0) + news * seen
            blur = errors["curvature"] * height / rows * math.sqrt(2 * self.size * news)
            values, vectors = np.linalg.eigh(found["_curvature"])
            values = np.maximum(values, 0) / _PACE + max(damping, blur)
            change = np.linalg.solve((vectors * values) @ vectors.T + np.diag(penalty), gradient)
        else:
            change = gradient / (method.typical_curvature(state) / _PACE + damping + penalty)
        if "slope" in sums:
            # A linear model's residuals can be far smaller than its target, so their bound follows
            # them down: Andrew et al., "Differentially Private Learning with Adaptive Clipping".
            size = (sums["slope"] + errors["slope"]) / rows / state["usual_slope"]
            residual = min(state["_widest"], residual * np.clip(size, 0.25, 4) ** 0.4)
            found["limits"] = np.array([reach, residual, height])
        weights = state["weights"] - change / max(1.0, float(np.linalg.norm(change)))
        news = 1 / max(1, step + 1 - int(_BURN_IN * self.steps))
        average = (1 - news) * state.get("_average", 0) + news * weights
        return state | found | {"weights": weights, "_average": average}

    def end(self, state: Arrays) -> Arrays:
        return state | {"weights": state["_average"]}
