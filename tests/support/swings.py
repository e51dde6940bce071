"""A method whose float32 contribution grows and shrinks by many orders of magnitude."""

import numpy as np

from cosilo.learning.cells.columns import Column
from cosilo.learning.method.interface import Method
from cosilo.learning.method.outcome import Outcome
from cosilo.learning.method.sums import Phase

SIZES = [1, 1.1, 1e9, 1e-6, 0, 3e-3, 2e-3]


def update(rows, step):
    return (SIZES[step] * rows * np.random.default_rng(step).normal(size=500)).astype(np.float32)


class Swing(Phase):
    name, reveals, steps = "swing", "", len(SIZES)

    def contribute(self, state, rows, local):
        return {"x": update(rows.train.height, int(state["step"]))}, local

    def advance(self, state, total):
        return state | {f"_{state['step']}": total["x"]}


class Swings(Method):
    def outcomes(self):
        return [Column("age", "number")]

    def phases(self):
        phase = Swing()
        phase.sample = self.training.sample
        return [phase]

    def outcome(self, state):
        return Outcome()
