"""A method whose float32 contribution grows and shrinks by many orders of magnitude."""

import numpy as np

from cosilo.learning.cells.columns import Column
from cosilo.learning.method.interface import Method
from cosilo.learning.method.outcome import Fit, Outcome
from cosilo.learning.method.sums import Loop, Sum

SIZES = [1, 1.1, 1e9, 1e-6, 0, 3e-3, 2e-3]


def update(rows, step):
    return (SIZES[step] * rows * np.random.default_rng(step).normal(size=500)).astype(np.float32)


class Swing(Loop):
    def __init__(self, sample):
        def measure(state, rows):
            return {"x": update(rows.train.height, rows.step)}

        self.sum = Sum(measure, "", times=len(SIZES), per_round=1, exact=False, sample=sample)

    def advance(self, state, total, step):
        return state | {f"_{step}": total["x"]}

    def end(self, state):
        return state


class Swings(Method):
    def outcomes(self):
        return [Column("age", "number")]

    def settings(self):
        return ["sample"]

    def sums(self):
        self.swing = Swing(self.training.sample)
        return [self.swing.sum]

    def run(self):
        return Fit(Outcome(), (yield from self.swing({})))
