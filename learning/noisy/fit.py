"""Fitting a model by repeating a noisy sum."""

import math
from abc import abstractmethod
from typing import ClassVar

from ...core.arrays import Arrays
from ..method import Loop, Predictor, Rows, Sum, Sums, Total
from .scaling import Spread
from .sums import Noisy, NoisySum


class NoisyFit(Loop):
    """The loop that fits a private model. Each step is one noisy sum over all rows."""

    reveals: ClassVar[str]
    rounds: ClassVar[int]  # by default
    steps: ClassVar[int]  # at the least
    sum: NoisySum

    def __init__(self, method: Predictor, share: float) -> None:
        rounds, each = self.schedule(method)
        sum = Sum(self.measure, self.reveals, name="fit", times=each * rounds, per_round=each)
        self.sum, self._model = NoisySum(method, share, sum, self.blocks), method.model

    def schedule(self, method: Predictor) -> tuple[int, int]:
        """The number of rounds, and of steps in each."""
        rounds = method.training.rounds or self.rounds
        return rounds, math.ceil(self.steps / rounds)

    @abstractmethod
    def run(self, model: Arrays, patients: float, spread: Spread) -> Sums[Arrays]:
        """`model` holds the scaling, and for a network any warm start."""

    def blocks(self, state: Arrays) -> dict[str, float]:
        return {"gradient": 1}

    @abstractmethod
    def measure(self, state: Arrays, rows: Rows) -> Arrays: ...


class GradientSteps(NoisyFit):
    """A fit by noisy gradient steps, whose result is the mean of the weights after a burn-in."""

    burn_in: ClassVar[float]  # the share of the steps that the mean leaves out

    @abstractmethod
    def moved(self, state: Arrays, noisy: Noisy, step: int) -> Arrays:
        """The next `weights`, and any other entries of the state that change."""

    def advance(self, state: Arrays, total: Total, step: int) -> Arrays:
        moved = self.moved(state, self.sum.read(state, total), step)
        weights, news = moved["weights"], 1 / max(1, step + 1 - int(self.burn_in * self.sum.times))
        moved["_mean"] = (1 - news) * state.get("_mean", 0) + news * weights
        return state | moved | {"weights": weights.astype(state["weights"].dtype)}

    def end(self, state: Arrays) -> Arrays:
        return self._model(state) | {"weights": state["_mean"].astype(state["weights"].dtype)}
