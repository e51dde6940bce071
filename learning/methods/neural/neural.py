"""What `mlp` and recipes share: standardised terms in, a strategy's rounds, and scores out."""

from typing import ClassVar

import numpy as np
import polars as pl

from ...evaluation.cuts import around
from ...evaluation.exact import Evaluation
from ...features.design import Design
from ...features.scaling import SCALING, Scaling
from ...method import Agreement, AnalysisSettings, Array, Arrays, Fit, Sum, Sums
from ...training.learner import Defaults, Learner
from ...training.strategies import strategy_for
from ...training.supervised import Supervised, Target

CHUNK = 8192  # rows scored at once, which bounds memory
REACH = 5.0  # in standard deviations: no input lies further out
LONGEST_GRADIENT = 10.0  # of a batch


class Neural(Supervised[Target], Learner[Target]):
    defaults = Defaults("fedadam", rounds=50, batch_size=32, server_learning_rate=0.01)
    default_missing = "impute"
    feature_keys = ("knots",)
    model_arrays: ClassVar[tuple[str, ...]] = (*SCALING, "weights", "classes", "usable", "merged")

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        self.design = Design(self, columns=self.tabular())

    def sums(self) -> list[Sum]:
        target = self.target if self.task == "regression" else None
        self.scaling = Scaling(self.design, target, exact=False)
        self.rounds, self.evaluation = strategy_for(self), Evaluation(self)
        scaling = self.scaling.sums if self.has_numbers else []
        return [*scaling, self.rounds.sum, *self.evaluation.sums]

    @property
    def has_numbers(self) -> bool:
        """Whether there is anything to standardise."""
        return bool(self.design.names) or self.task == "regression"

    def prepared(self) -> Sums[Arrays]:
        """All that the rounds need but the first weights."""
        model = self.counted()
        return (yield from self.scaling.run(model)) if self.has_numbers else model

    def run(self) -> Sums[Fit]:
        model = yield from self.prepared()
        cuts = around(self.base_rates(model).item()) if self.task == "binary" else {}
        model = yield from self.rounds(model | cuts)
        return (yield from self.evaluation.run(model, self.left_out()))

    def inputs(self, state: Arrays, frame: pl.DataFrame) -> Array:
        """Standardised terms, with outliers drawn in smoothly, as in Holzmüller et al., "Better
        by Default: Strong Pre-Tuned MLPs and Boosted Trees on Tabular Data" (NeurIPS 2024)."""
        inputs = np.empty((frame.height, len(self.design.names)), np.float32)
        for start in range(0, frame.height, CHUNK):
            terms = self.design.matrix(state, frame.slice(start, CHUNK))
            inputs[start : start + CHUNK] = terms / np.hypot(1, terms / REACH)
        return inputs
