"""Privacy for a whole silo, in federations of many small clients.

DP-FedAvg: McMahan et al., "Learning Differentially Private Recurrent Language Models" (ICLR 2018).
A silo trains as it likes, and its whole change is clipped. A silo that is left out is one that
holds no rows, and so contributes only noise. The coordinator picks each round's sample, so every
round is charged in full.
"""

from collections.abc import Callable

import numpy as np

from ...core.arrays import Array, Arrays, nested
from ...core.errors import CosiloError
from ..method.interface import Method
from ..method.sums import Rows
from ..training.learner import Learner
from ..training.strategies import strategy_for
from .sums import NoisyPhase


def clipped(values: Array, bound: float) -> Array:
    """`values / bound`, shortened to a norm of at most 1. All zero if any is not finite."""
    scaled = np.asarray(values, np.float64) / bound
    norm = float(np.linalg.norm(scaled.ravel()))
    return scaled / max(1.0, norm) if np.isfinite(norm) else np.zeros_like(scaled)


class SiloFit(NoisyPhase):
    """The learner's strategy, with each silo's change clipped and all silos weighted alike.

    `clip` is the kind's default for `[privacy] clip`. Buffers stay as they began.
    """

    name = "fit"
    trains = True
    reveals = "the silos' clipped changes to the model, with noise"
    integers = np.int32  # a clipped change spans few steps of the grid

    def __init__(self, learner: Learner, share: float, clip: float = 1.0) -> None:
        training, privacy = learner.training, learner.analysis.privacy
        assert privacy is not None
        if training.strategy == "scaffold":
            raise CosiloError(
                'Strategy "scaffold" has no differentially private form. Choose "fedavg".'
            )
        for key in ("stop_at", "patience"):
            if getattr(training, key) is not None:
                raise CosiloError(f"Private rounds are not scored, so remove [training] {key}.")
        self.learner, self.strategy = learner, strategy_for(learner)
        self.clip = privacy.clip or clip
        super().__init__(learner, share, self.strategy.steps, "silo", training.sample)
        self.steps_per_round = 1

    def begin(self, state: Arrays) -> Arrays:
        return self.strategy.begin(state)

    def blocks(self, state: Arrays) -> dict[str, float]:
        return {"change": 1}

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        problem = self.learner.problem(state, rows, local)
        rng = rows.rng(self.learner.training.seed, state["step"])
        change, _ = self.strategy.descend(problem, state, rng, local)
        return {"change": clipped(change, self.clip)}, local | problem.private()

    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        mean = sums["change"] * (self.clip / int(sums["silos"]))
        return state | self.strategy.apply(state, mean.astype(state["weights"].dtype), {})


class SiloSums(NoisyPhase):
    """One sum over all silos of a few values, such as each silo's accuracy.

    `values(state, rows, local)` gives an array for each name in `bounds`, all zero for a silo with
    no rows. Each is clipped to its bound in L2 norm. The noisy totals are left under `into`, with
    the number of silos as "silos" and the noise's standard deviations under "error".
    """

    name = "evaluate"
    reveals = "the silos' clipped scores and sizes, with noise"

    def __init__(
        self,
        method: Method,
        share: float,
        bounds: dict[str, float],
        values: Callable[[Arrays, Rows, Arrays], Arrays],
        into: str = "_sums",
    ) -> None:
        super().__init__(method, share, 1, "silo")
        self.bounds, self.values, self.into = bounds, values, into

    def blocks(self, state: Arrays) -> dict[str, float]:
        return dict.fromkeys(self.bounds, 1)

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        values = self.values(state, rows, local)
        return {name: clipped(values[name], bound) for name, bound in self.bounds.items()}, local

    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        found = {"silos": sums["silos"]}
        for name, bound in self.bounds.items():
            found[name] = np.asarray(sums[name] * bound)
            found[f"error.{name}"] = np.array(errors[name] * bound)
        return state | nested(self.into, found)
