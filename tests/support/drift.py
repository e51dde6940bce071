"""Rounds with no learning in them: each silo's change is known, and its size swings."""

import numpy as np

from cosilo.learning.method.outcome import Fit, Outcome
from cosilo.learning.training.learner import Learner
from cosilo.learning.training.strategies import strategy_for
from cosilo.learning.training.trainer import Trainer, Update

PARAMETERS = 10_000
SWINGS = 1, 1, 50, 0.02, 0, 1


def change(rows, step):
    """Its first part is a thousand times the rest, as in layers of a network."""
    drawn = np.random.default_rng([rows, step]).standard_normal(PARAMETERS, np.float32)
    return drawn * np.where(np.arange(PARAMETERS) < 4096, 1, 1e-3).astype("f4") * SWINGS[step]


class Known(Trainer):
    def __init__(self, rows):
        self.rows, self.step = rows.train.height, rows.step

    def train(self, weights, steps):
        return Update(change(self.rows, self.step), self.rows, 1)


class Drift(Learner):
    default_metric = "loss"

    def sums(self):
        self.rounds = strategy_for(self)
        return [self.rounds.sum]

    def run(self):
        return Fit(Outcome(), (yield from self.rounds({"rows": np.array(self.counts.rows)})))

    def initial(self, state):
        return {"weights": np.zeros(PARAMETERS, np.float32)}

    def trainer(self, state, rows):
        return Known(rows)

    def predict(self, model, frame):
        return frame.select(prediction=0)

    def score(self, model, frame):
        return {}

    def metrics(self, sums):
        return {}
