"""FedAvg: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized
Data" (AISTATS 2017).

Each silo takes gradient steps from the shared weights w and contributes n_i (w_i - w) and n_i.
The coordinator adds their quotient to w. The same sum scores the model that the silos were sent.
"""

from collections.abc import Iterator

import numpy as np

from ...core.arrays import Array, Arrays, nested, under
from ..disclosure.counts import has_test
from ..evaluation.predictor import seen_at_silo
from ..method.sums import Phase, Rows
from .learner import Learner, Problem
from .review import progress_of, reviewed
from .stopping import stopped, with_best


class FedAvg(Phase):
    name = "fit"
    trains = True
    reveals = "the silos' weighted changes to the model, their rows, and the model's summed errors"
    default_server_learning_rate = 1.0
    keys: tuple[str, ...] = ()  # those of `[training]` that only some strategies read

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.training = training = learner.training
        defaults = learner.defaults
        self.steps = training.rounds or defaults.rounds
        self.sample = training.sample
        self.local_epochs = training.local_epochs or defaults.local_epochs
        self.batch_size = training.batch_size or defaults.batch_size
        own_strategy = training.strategy in (None, defaults.strategy)
        self.server_learning_rate = (
            training.server_learning_rate
            or (own_strategy and defaults.server_learning_rate)
            or self.default_server_learning_rate
        )

    def begin(self, state: Arrays) -> Arrays:
        return state if "weights" in state else state | self.learner.initial(state)

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Array | slice]:
        for _ in range(self.local_epochs if size else 0):
            if self.batch_size == "all" or self.batch_size >= size:
                yield slice(None)
            else:
                yield from np.array_split(rng.permutation(size), -(-size // self.batch_size))

    def correct(self, gradient: Array, weights: Array, state: Arrays, local: Arrays) -> None:
        """Change a local gradient in place."""

    def descend(
        self, problem: Problem, state: Arrays, rng: np.random.Generator, local: Arrays
    ) -> tuple[Array, int]:
        """The change to the weights after local training, and the steps that it took."""
        weights, rate, taken = state["weights"].copy(), self.learner.learning_rate(state), 0
        with np.errstate(all="ignore"):  # divergence is reported by the sum
            for batch in self.batches(problem.size, rng):
                gradient = problem.gradient(weights, batch)
                self.correct(gradient, weights, state, local)
                gradient *= rate
                weights -= gradient
                taken += 1
            weights -= state["weights"]
        return weights, taken

    def extras(
        self, change: Array, taken: int, size: int, state: Arrays, local: Arrays
    ) -> tuple[Arrays, Arrays]:
        """What a strategy adds to the contribution, and to `local`."""
        return {}, {}

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        learner = self.learner
        model = seen_at_silo(learner, state, local)
        given = nested("train", learner.training_score(model, rows))
        if has_test(state, learner.agreed, self.sample):
            given |= nested("test", learner.score(model, rows.test))
        problem = learner.problem(state, rows, local)
        rng = rows.rng(self.training.seed, state["step"])
        change, taken = self.descend(problem, state, rng, local)
        extra, kept = self.extras(change, taken, problem.size, state, local)
        change *= problem.size
        buffers = {name: array * problem.size for name, array in problem.buffers().items()}
        given |= {"change": change, "size": np.array(problem.size)} | nested("buffer", buffers)
        return given | extra, local | problem.private() | kept

    def apply(self, state: Arrays, change: Array, total: Arrays) -> Arrays:
        """The entries of the state that the mean change alters. It may be overwritten."""
        if self.server_learning_rate != 1:
            change *= self.server_learning_rate
        change += state["weights"]
        return {"weights": change}

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        state = state | reviewed(self.learner, state, total, int(state["step"]))
        size = int(total["size"])
        if size == 0:
            return state
        buffers = {}
        for name, array in nested("buffer", under("buffer", total)).items():
            mean = array // size if array.dtype.kind == "i" else array / size
            buffers[name] = np.asarray(mean, state[name].dtype)
        change = total["change"]
        change /= size
        return state | buffers | self.apply(state, change, total)

    def finished(self, state: Arrays) -> bool:
        return stopped(state)

    def end(self, state: Arrays) -> Arrays:
        return with_best(state) if stopped(state) else state

    def progress(self, state: Arrays) -> dict[str, float]:
        return progress_of(state)
