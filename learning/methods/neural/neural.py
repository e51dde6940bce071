"""What `mlp` and `torch` share: standardised terms in, a strategy's rounds, and scores out."""

from abc import abstractmethod

import numpy as np
import polars as pl

from ...evaluation.cuts import around
from ...evaluation.exact import Evaluation
from ...features.design import Design
from ...features.scaling import SCALING, Scaling, scaling_key
from ...method import Agreement, AnalysisSettings, Array, Arrays, Fit, Rows, Sum, Sums
from ...training.learner import Defaults, Learner
from ...training.strategies import strategy_for
from ...training.supervised import Supervised, Target

CHUNK = 8192  # rows scored at once, which bounds memory
_REACH = 5.0  # in standard deviations: no input lies further out
LONGEST_GRADIENT = 10.0  # of a batch


class Neural(Supervised[Target], Learner[Target]):
    defaults = Defaults("fedadam", rounds=50, batch_size=32, server_learning_rate=0.01)
    default_missing = "impute"
    feature_keys = ("knots",)
    model_arrays = (*SCALING, "weights", "classes", "usable", "merged", "buffer", "fixed", "layout")

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        self.design = Design(self)

    def sums(self) -> list[Sum]:
        target = self.target if self.task == "regression" else None
        self.scaling = Scaling(self.design, target, exact=False)
        self.rounds, self.evaluation = strategy_for(self), Evaluation(self)
        return [*self.scaling.sums, self.rounds.sum, *self.evaluation.sums]

    def run(self) -> Sums[Fit]:
        model = yield from self.scaling.run(self.counted())
        cuts = around(self.base_rates(model).item()) if self.task == "binary" else {}
        model = yield from self.rounds(model | cuts)
        return (yield from self.evaluation.run(model, self.left_out()))

    def inputs(self, state: Arrays, frame: pl.DataFrame) -> Array:
        """Standardised terms, with outliers drawn in smoothly, as in Holzmüller et al., "Better
        by Default: Strong Pre-Tuned MLPs and Boosted Trees on Tabular Data" (NeurIPS 2024)."""
        inputs = np.empty((frame.height, len(self.design.names)), np.float32)
        for start in range(0, frame.height, CHUNK):
            terms = self.design.matrix(state, frame.slice(start, CHUNK))
            inputs[start : start + CHUNK] = terms / np.hypot(1, terms / _REACH)
        return inputs

    def examples(self, state: Arrays, rows: Rows) -> tuple[Array, Array]:
        """The inputs and labels of a silo's training rows."""
        key, train = scaling_key(self, state), rows.train
        return rows.remember(key, lambda: (self.inputs(state, train), self.labels(state, train)))

    @abstractmethod
    def forward(self, model: Arrays, inputs: Array) -> Array: ...

    def outputs(self, model: Arrays, frame: pl.DataFrame) -> Array:
        return self.forward(model, self.inputs(model, frame))

    def training_score(self, model: Arrays, rows: Rows) -> Arrays:
        inputs, labels = self.examples(model, rows)
        return self.score_outputs(model, self.forward(model, inputs), labels)
