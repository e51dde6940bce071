"""What `mlp` and `torch` share: standardised terms in, a strategy's rounds, and scores out."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays
from ...disclosure.census import Census
from ...evaluation.predictor import Compare, Evaluate
from ...features.design import Design
from ...features.scaling import Impute, Scale, scaling
from ...method import study
from ...method.sums import Agreement, Phase, Rows
from ...training.learner import Learner
from ...training.strategies import strategy_for
from ...training.supervised import Supervised

CHUNK = 8192  # rows scored at once, which bounds memory
_REACH = 5.0  # in standard deviations: no input lies further out
_LARGEST_STEP = 10.0  # the norm of a batch's gradient


def tamed(gradient: Array) -> Array:
    """The gradient, shortened in place if it is so long that one batch could undo training."""
    norm = float(np.sqrt(gradient @ gradient))
    if norm > _LARGEST_STEP:
        gradient *= _LARGEST_STEP / norm
    return gradient


class _Terms(Design):
    """Imputes by default, and sees no value of an unusable feature."""

    def __init__(self, method: Supervised) -> None:
        super().__init__(method)
        self.blanked = method.blanked
        self.imputed = [
            column
            for column in self.columns
            if (self.features[column.name].missing or method.default_missing) == "impute"
        ]

    def terms(self, state: Arrays, frame: pl.DataFrame) -> Iterator[Array]:
        return super().terms(state, self.blanked(state, frame))


class _Impute(Impute):
    def __init__(self, method: "Neural") -> None:
        super().__init__(method.design)
        self.blanked = method.blanked

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        shown = replace(rows, train=self.blanked(state, rows.train))
        return super().contribute(state, shown, local)


class Neural(Supervised, Learner):
    default_missing = "impute"

    def __init__(self, analysis: study.AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        self.design = _Terms(self)

    def phases(self) -> list[Phase]:
        return [
            Census(self),
            _Impute(self),
            Scale(self.design, self.target if self.task == "regression" else None),
            strategy_for(self),
            Evaluate(self),
            Compare(self),
        ]

    def model(self, state: Arrays) -> Arrays:
        own = {name: state[name] for name in ("weights", "classes", "usable") if name in state}
        return own | scaling(state)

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
        key = ("examples", *(array.tobytes() for array in scaling(state).values()))
        return rows.remember(
            key, lambda: (self.inputs(state, rows.train), self.labels(state, rows.train))
        )

    @abstractmethod
    def forward(self, model: Arrays, inputs: Array) -> Array: ...

    def outputs(self, model: Arrays, frame: pl.DataFrame) -> Array:
        return self.forward(model, self.inputs(model, frame))

    def training_score(self, model: Arrays, rows: Rows) -> Arrays:
        inputs, labels = self.examples(model, rows)
        return self.score_outputs(model, self.forward(model, inputs), labels)
