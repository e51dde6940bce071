"""A language model with differential privacy for each whole silo."""

import math
from collections.abc import Collection

import numpy as np

from ....core.errors import CosiloError
from ...method import Agreement, AnalysisSettings, Arrays, Fit, Outcome, Rows, Sum, Sums
from ...method.outcome import ForestPlot
from ...noisy.intervals import Estimate, stated
from ...noisy.silo_level import SiloFit, clipped
from ...noisy.sums import NoisySum
from ...training.learner import Defaults
from .next_word import NextWord

_FIT_SHARE = 0.8  # of a private run's cost; the rest pays for its metrics
_CLIP = 1.0
_PRIVATE_STEP = 2.0  # the server learning rate, where the noise allows
_MOST_NOISE = 0.1  # in each weight by the end of a run, about the size of a first embedding


class PrivateNextWord(NextWord):
    has_private_form = True
    why_unused = "has no use in this strategy, or in private rounds, which are unscored. Remove it."
    defaults = Defaults("fedavg", 10, local_epochs=2, batch_size=64, learning_rate=0.5)
    default_metric = "accuracy_silo_mean"
    metric_names: tuple[str, ...]  # type: ignore[assignment]  # the base's is inferred as five

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        assert analysis.privacy is not None
        if analysis.privacy.protect != "silo":
            raise CosiloError(
                "Kind 'next_word' hides a whole client, not one row. "
                'Add protect = "silo" to [privacy].'
            )
        if analysis.privacy.bounds:
            raise CosiloError("Kind 'next_word' reads no numbers. Remove [privacy] bounds.")
        self.names = ["accuracy", "personal_accuracy"] if self.options.personal else ["accuracy"]
        self.metric_names = tuple(f"{name}_silo_mean" for name in self.names)

    def settings(self) -> Collection[str]:
        return {*super().settings()} - {"stop_at", "patience", "bits"}

    def sums(self) -> list[Sum]:
        self.fit = fit = SiloFit(self, _FIT_SHARE, _CLIP)
        if self.training.server_learning_rate is None and self.training.strategy is None:
            # With few silos or a small epsilon, full steps would drown the weights in noise.
            noise = fit.sum.error * fit.clip / self.agreed.invited(fit.sum.sample)
            noise *= math.sqrt(fit.sum.times)
            fit.strategy.server_learning_rate = min(_PRIVATE_STEP, _MOST_NOISE / noise)
        # Noise in the divisor matters less, as accuracies are far below 1.
        blocks, share = {"holders": 0.3} | dict.fromkeys(self.names, 1.0), 1 - _FIT_SHARE
        scores = Sum(self._accuracies, "the silos' accuracies, and their number", name="evaluate")
        self.scores = NoisySum(self, share, scores, blocks, "silo")
        return [fit.sum, self.scores]

    def _accuracies(self, model: Arrays, rows: Rows) -> Arrays:
        """A silo's accuracies, and a 1 to count it, so that the totals give means over silos."""
        values = dict.fromkeys(["holders", *self.names], np.array(0.0))
        for name in self.names:
            scored = model if name == "accuracy" else self.fine_tuned(model, rows)
            if metrics := self.metrics(self.score(scored, rows.test)):
                values[name], values["holders"] = clipped(metrics["accuracy"], 1), np.array(1.0)
        return values

    def run(self) -> Sums[Fit]:
        model = yield from self.fit(self.start)
        sums, errors = yield from self.scores.estimate(model)
        if (holders := float(sums["holders"])) < 4 * errors["holders"]:
            note = (
                "Held-out metrics are left out: too few silos hold rows out to show through noise."
            )
            return Fit(Outcome(notes=[note]), model)
        count = Estimate.around(holders, errors["holders"])
        means = [
            Estimate.around(float(sums[name]), errors[name]).over(count).within(0, 1)
            for name in self.names
        ]
        values, low, high = map(list, zip(*means, strict=True))
        title = "Mean over silos, with noise"
        plot = ForestPlot(title, "Top-1 accuracy", self.names, values, low, high)
        scores = dict(zip(self.metric_names, means, strict=True))
        return Fit(stated(scores, "test", {}) | Outcome(plots={"accuracy": plot}), model)
