"""A round with no learning in it: silo i adds a constant to one float32 vector, then FedAvg."""

import numpy as np

from cosilo.learning.cells.columns import Column
from cosilo.learning.method.outcome import Fit, Outcome
from cosilo.learning.training.learner import Defaults, Learner
from cosilo.learning.training.strategies import strategy_for
from cosilo.learning.training.trainer import Problem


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

    def sums(self):
        self.rounds = strategy_for(self)
        return [self.rounds.sum]

    def run(self):
        model = yield from self.rounds({})
        moved = model["weights"] - self.initial({})["weights"]
        metrics = {"least_move": float(moved.min()), "most_move": float(moved.max())}
        return Fit(Outcome(metrics=metrics), model)

    def initial(self, state):
        size = self.analysis.model.settings["params"]
        return {"weights": np.random.default_rng(0).random(size, np.float32) * 2 - 1}

    def trainer(self, state, rows):
        return Constant(rows)

    def predict(self, model, frame):
        return frame.select(prediction="step")

    def score(self, model, frame):
        return {}

    def metrics(self, sums):
        return {}
