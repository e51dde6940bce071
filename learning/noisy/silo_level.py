"""Privacy for a whole silo, in federations of many small clients.

DP-FedAvg: McMahan et al., "Learning Differentially Private Recurrent Language Models" (ICLR 2018).
A silo trains as it likes, and its whole change is clipped. A silo that is left out is one that
holds no rows, and so contributes only noise. The coordinator picks each round's sample, so every
round is charged in full.
"""

from dataclasses import replace

import numpy as np

from ...core.errors import CosiloError
from ..method import Array, Arrays, Loop, Rows, Total
from ..training.learner import Learner
from ..training.strategies import strategy_for
from .sums import NoisySum


def clipped(values: Array | float, bound: float) -> Array:
    """`values / bound`, shortened to a norm of at most 1. All zero if any is not finite."""
    scaled = np.asarray(values, np.float64) / bound
    norm = float(np.linalg.norm(scaled.ravel()))
    return scaled / max(1.0, norm) if np.isfinite(norm) else np.zeros_like(scaled)


class SiloFit(Loop):
    """The learner's strategy, with each silo's change clipped and all silos weighted alike.

    `clip` is the kind's default for `[privacy] clip`. Buffers stay as they began.
    """

    sum: NoisySum

    def __init__(self, learner: Learner, share: float, clip: float = 1.0) -> None:
        assert learner.analysis.privacy is not None
        if learner.strategy == "scaffold":
            raise CosiloError(
                'Strategy "scaffold" has no differentially private form. Choose "fedavg".'
            )
        self.strategy, self.clip = strategy_for(learner), learner.analysis.privacy.clip or clip
        reveals = "the silos' clipped changes to the model"
        rounds = replace(self.strategy.sum, measure=self._change, reveals=reveals)
        self.sum = NoisySum(learner, share, rounds, {"change": 1}, "silo")
        self.sum.integers = np.int32  # a clipped change spans few steps of the grid

    def _change(self, state: Arrays, rows: Rows) -> Arrays:
        return {"change": clipped(self.strategy.train(state, rows).change, self.clip)}

    def begin(self, given: Arrays) -> Arrays:
        return self.strategy.begin(given)

    def advance(self, state: Arrays, total: Total, step: int) -> Arrays:
        mean = self.sum.read(state, total).sums["change"] * (self.clip / total.silos)
        return state | self.strategy.apply(state, mean.astype(state["weights"].dtype), {})

    def end(self, state: Arrays) -> Arrays:
        return self.strategy.end(state)
