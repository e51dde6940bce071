"""FedAvg: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized
Data" (AISTATS 2017).

Each silo takes gradient steps from the shared weights w and contributes n_i (w_i - w) and n_i.
The coordinator adds their quotient to w. The same sum scores the model that the silos were sent.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ...core.arrays import Array, Arrays, nested, under
from ..evaluation.cuts import with_cuts
from ..method import Loop, Rows, Sum, Total, seen_at_silo
from .compression import Compression
from .learner import Learner
from .stopping import check_stopping, ending, held_scores, progress_of, reviewed, stopped, with_best
from .trainer import LocalSteps, Update
from .validation import Parted


class FedAvg(Loop):
    """Given a model without `weights`, or a warm start's, it ends with the trained model."""

    reveals = "the silos' weighted changes to the model, their rows, and the model's summed errors"
    default_server_learning_rate = 1.0

    def __init__(self, learner: Learner) -> None:
        self.learner, self.training = learner, learner.training
        training, defaults = learner.training, learner.defaults
        self.server_learning_rate = (
            training.server_learning_rate
            or (learner.strategy == defaults.strategy and defaults.server_learning_rate)
            or self.default_server_learning_rate
        )
        rounds = Sum(self.measure, self.reveals, name="fit", per_round=1, progress=progress_of)
        times = training.rounds or defaults.rounds
        self.sum = replace(rounds, times=times, exact=False, sample=training.sample)
        silos = learner.agreed.invited(training.sample)
        self.compression = Compression(training.bits, silos, training.sample)
        check_stopping(learner, times)

    def begin(self, given: Arrays) -> Arrays:
        return given if "weights" in given else given | self.learner.initial(given)

    def correct(self, state: Arrays, local: Arrays, gradient: Array, weights: Array) -> None:
        """Change a local gradient in place."""

    def train(self, state: Arrays, rows: Rows) -> Update:
        training, defaults = self.training, self.learner.defaults
        steps = LocalSteps(
            training.local_epochs or defaults.local_epochs,
            training.batch_size or defaults.batch_size,
            self.learner.learning_rate(state),
            rows.rng(training.seed),
            partial(self.correct, state, rows.local),
        )
        update = self.learner.trainer(state, rows).train(state["weights"], steps)
        rows.local.update(update.local)
        return update

    def extras(self, state: Arrays, rows: Rows, update: Update) -> Arrays:
        """What a strategy adds to the contribution."""
        return {}

    def scores(self, state: Arrays, rows: Rows) -> Arrays:
        """What the state has under the name of a split replaces the model's own for those rows."""
        learner = self.learner
        model = seen_at_silo(learner.model(state), rows) | with_cuts(state)
        given = nested("train", learner.training_score(model, rows))
        given |= held_scores(rows, lambda of, frame: learner.score(model | under(of, state), frame))
        if isinstance(rows, Parted) and (rival := under("rival", state)):
            rival = model | rival | under("validation", state)
            given |= nested("rival", learner.score(rival, rows.validation))
        return given

    def measure(self, state: Arrays, rows: Rows) -> Arrays:
        given = self.scores(state, rows)
        change, size, _, buffers, _ = update = self.train(state, rows)
        given |= self.extras(state, rows, update)
        change *= size
        given |= {f"buffer.{name}": array * size for name, array in buffers.items()}
        return given | self.compression.upload(state, change, rows.local) | {"size": np.array(size)}

    def apply(self, state: Arrays, change: Array, total: Arrays) -> Arrays:
        """The entries of the state that the mean change alters. It may be overwritten."""
        if self.server_learning_rate != 1:
            change *= self.server_learning_rate
        change += state["weights"]
        return {"weights": change}

    def advance(self, state: Arrays, total: Total, step: int) -> Arrays:
        state = state | reviewed(self.learner, state, total, step)
        agreed = self.learner.agreed
        if agreed.fewest(self.training.sample) < agreed.silos:
            # Rounds of different silos do not compare, so each scores the best model again.
            state |= nested("rival", under("_best", state))
        size = int(total["size"])
        if size == 0:
            return state
        buffers = {}
        for name, array in nested("buffer", under("buffer", total)).items():
            mean = array // size if array.dtype.kind == "i" else array / size
            buffers[name] = np.asarray(mean, state[name].dtype)
        change = self.compression.change(state, total)
        change /= size
        after = state | buffers | self.apply(state, change, total)
        after = self.compression.broadcast(state, after, total, self.sum.times - step - 1)
        return after | self.learner.carried(state, after)

    def finished(self, state: Arrays) -> bool:
        return stopped(state)

    def end(self, state: Arrays) -> Arrays:
        return self.learner.model(with_best(state)) | ending(state)
