"""The folds' models as one predictor, which gives each row to the model that has not seen it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from ...core.arrays import nested, under
from ..cells.columns import Column
from ..evaluation.cuts import CUTS
from ..evaluation.performance import Scorable
from ..method import Array, Arrays, Outcome, Predictor, Rows, Sum, Sums

FOLD = "__fold__"  # a column of the frames that it scores, by which they are sorted


class OutOfFold(Predictor):
    """Its model holds each fold's model under that fold's number, and the first's `COMMON`."""

    COMMON = ("classes", "target_center", "target_scale")

    def __init__(self, method: Predictor) -> None:
        super().__init__(method.analysis, method.agreed)
        self._method, self.metric_names = method, method.metric_names

    def outcomes(self) -> list[Column]:
        return self._method.outcomes()

    def sums(self) -> list[Sum]:
        return []

    def run(self) -> Sums[Outcome]:
        yield from ()
        return Outcome()

    def _folds(self, model: Arrays, frame: pl.DataFrame) -> Iterator[tuple[Arrays, pl.DataFrame]]:
        """Each fold's model with its rows. There is at least one fold, even of no rows."""
        cuts = {name: model[name] for name in model.keys() & {CUTS}}
        for (fold,), part in (frame.partition_by(FOLD, as_dict=True) or {(0,): frame}).items():
            local = nested("local", under(f"local.{fold}", model))
            yield under(str(fold), model) | local | cuts, part

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        return pl.concat(self._method.predict(*fold) for fold in self._folds(model, frame))

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        each = [self._method.score(*fold) for fold in self._folds(model, frame)]
        sums = {
            name: np.sum([own[name] for own in each], 0, a.dtype) for name, a in each[0].items()
        }
        if "moments" in sums:  # each fold's are about a center of its own
            offsets = frame[self.outcomes()[0].name].to_numpy() - model.get("target_center", 0.0)
            sums["moments"] = np.array([offsets.sum(), offsets @ offsets])
        return {name: array * (not name.startswith("silo_")) for name, array in sums.items()}

    def scored_rows(self, model: Arrays, frame: pl.DataFrame, rows: Rows) -> tuple[Array, Array]:
        assert isinstance(self._method, Scorable)
        found = []
        for own, part in self._folds(model, frame):
            both = self._method.scored_rows(own, part, replace(rows, test=part, memo={}))
            if "target_scale" in own:
                shift, scale = own["target_center"] - model["target_center"], model["target_scale"]
                both = tuple((each * own["target_scale"] + shift) / scale for each in both)
            found.append(both)
        outputs, labels = map(np.concatenate, zip(*found, strict=True))
        return outputs, labels

    def metrics(self, sums: Arrays) -> dict[str, float]:
        return self._method.metrics(sums)

    def score_outcome(self, sums: Arrays) -> Outcome:
        return self._method.score_outcome(sums)
