"""A round with no learning in it: silo i adds a constant to one float32 vector, then FedAvg."""

import numpy as np

from cosilo.learning.cells.columns import Column
from cosilo.learning.disclosure.counts import Count
from cosilo.learning.method.outcome import Outcome
from cosilo.learning.training.learner import Defaults, Learner, Problem
from cosilo.learning.training.strategies import strategy_for


def step(silo):
    return 0.001 * (silo + 1)


class Constant(Problem):
    def __init__(self, rows):
        self.size, self.step = rows.train.height, rows.train["step"][0]

    def gradient(self, weights, batch):
        return np.full_like(weights, -self.step)


class Drift(Learner):
    default_metric = "loss"
    defaults = Defaults(learning_rate=1.0)

    def outcomes(self):
        return [Column("step", "number")]

    def phases(self):
        return [Count(self), strategy_for(self)]

    def initial(self, state):
        size = self.analysis.model.settings["params"]
        return {"weights": np.random.default_rng(0).random(size, np.float32) * 2 - 1}

    def problem(self, state, rows, local):
        return Constant(rows)

    def model(self, state):
        return {"weights": state["weights"]}

    def predict(self, model, frame):
        return frame.select(prediction="step")

    def score(self, model, frame):
        return {}

    def metrics(self, sums):
        return {}

    def outcome(self, state):
        moved = state["weights"] - self.initial(state)["weights"]
        return Outcome(metrics={"least_move": float(moved.min()), "most_move": float(moved.max())})
