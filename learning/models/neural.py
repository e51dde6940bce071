"""What `mlp` and `torch` share: standardised terms in, a strategy's rounds, and scores out."""

from abc import abstractmethod

import numpy as np
import polars as pl

from .. import study
from ..design import Design
from ..evaluate import Compare, Evaluate
from ..learner import Learner
from ..phase import Array, Arrays, Phase, Rows, Terms, nested, under
from ..scale import Impute, Scale, scaling
from ..strategies import strategy_for
from .supervised import CountClasses, Supervised

CHUNK = 8192  # rows scored at once, which bounds memory
_REACH = 5.0  # in standard deviations: no input lies further out
_LARGEST_STEP = 2.0  # the norm of a batch's gradient


def tamed(gradient: Array) -> Array:
    """The gradient, shortened in place if it is so long that one batch could undo training."""
    norm = float(np.sqrt(gradient @ gradient))
    if norm > _LARGEST_STEP:
        gradient *= _LARGEST_STEP / norm
    return gradient


class Neural(Supervised, Learner):
    default_missing = "impute"

    def __init__(self, analysis: study.Analysis, terms: Terms) -> None:
        features = {
            name: feature.model_copy(update={"missing": feature.missing or self.default_missing})
            for name, feature in analysis.features.items()
        }
        super().__init__(analysis.model_copy(update={"features": features}), terms)
        self.design = Design(self)

    def phases(self) -> list[Phase]:
        return [
            CountClasses(self),
            Impute(self.design),
            Scale(self.design, self.target if self.task == "regression" else None),
            strategy_for(self),
            Evaluate(self),
            Compare(self),
        ]

    def model(self, state: Arrays) -> Arrays:
        own = {name: state[name] for name in ("weights", "classes") if name in state}
        return own | scaling(state) | nested("buffer", under("buffer", state))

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
