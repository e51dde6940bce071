"""Running an `ArrayRecipe`: its shared arrays, end to end, are the model's `weights`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ....core.arrays import Array, Arrays, nested, under
from ....core.errors import CosiloError
from ...training.trainer import LocalSteps, Update
from .examples import SiloExamples
from .recipe import ArrayRecipe, LocalRound
from .runner import (
    KEPT,
    Blueprint,
    Corrections,
    Runner,
    check_layout,
    layout_of,
    matching,
    shuffled,
)


def _shapes(weights: Any) -> list[tuple[str, tuple[int, ...]]]:
    if not isinstance(weights, dict):
        raise CosiloError("The recipe's `initial` and `train` must return a dictionary of arrays.")
    return sorted((name, np.shape(array)) for name, array in weights.items())


class ArrayRunner(Runner):
    def __init__(self, recipe: ArrayRecipe, plan: Blueprint) -> None:
        self.recipe = recipe
        built = recipe.initial(plan.inputs, plan.outputs, np.random.default_rng(plan.seed))
        self._layout = layout_of(_shapes(built))
        self._built = self.weights = {name: np.asarray(array) for name, array in built.items()}
        self._kept = matching(recipe.kept, built, "kept")
        self._shared = sorted(built.keys() - self._kept)
        if not self._shared or any(built.dtype.kind != "f" for built in self._built.values()):
            raise CosiloError("The recipe's weights must be floats, and not all of them `kept`.")

    def _flat(self, weights: Arrays) -> Array:
        return np.concatenate([np.ravel(weights[name]) for name in self._shared], dtype=np.float32)

    def first(self, base_rates: Array | None) -> Arrays:
        return {"weights": self._flat(self._built), "layout": self._layout}

    def _named(self, state: Arrays) -> Arrays:
        check_layout(state, self._layout)
        ends = np.cumsum([self._built[name].size for name in self._shared])
        parts = dict(zip(self._shared, np.split(state["weights"], ends[:-1]), strict=True))
        parts |= under(KEPT, state)
        return {
            name: parts.get(name, built).reshape(built.shape).astype(built.dtype)
            for name, built in self._built.items()
        }

    def load(self, state: Arrays) -> None:
        self.weights = self._named(state)

    def train(
        self, state: Arrays, round: LocalRound, steps: LocalSteps, more: Corrections
    ) -> Update:
        examples = cast(SiloExamples, round.examples)
        round = replace(round, batches=map(examples.batch, shuffled(steps, len(examples))))
        weights = self._named(state)
        if examples:
            weights = self.recipe.train(weights, round)
        if _shapes(weights) != _shapes(self._built):
            raise CosiloError("The recipe's `train` must return the names and shapes it was given.")
        kept = nested("kept", {name: np.array(weights[name]) for name in self._kept})
        return Update(self._flat(weights) - state["weights"], len(examples), 1, local=kept)

    def each_batch(
        self, model: Arrays, examples: SiloExamples, size: int, read: Callable[[Any, Any], None]
    ) -> None:
        weights = self._named(model)
        for *inputs, targets in map(examples.batch, examples.in_order(size)):
            outputs = np.asarray(self.recipe.forward(weights, *inputs))
            is_column = self.recipe.task != "custom" and outputs.shape[1:] == (1,)
            read(outputs[:, 0] if is_column else outputs, targets)
