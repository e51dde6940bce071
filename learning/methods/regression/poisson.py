"""Poisson regression, for counts and rates."""

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ....core.results import FLOW
from ...cells.columns import Column, Limits
from ...evaluation.scores import METRICS
from ...method import Array, Arrays, Outcome
from .families import PoissonFamily
from .glm import Glm, offset_column
from .objective import NullModel
from .options import PoissonOptions


class Poisson(Glm[PoissonOptions]):
    family = PoissonFamily()
    default_metric = "deviance"
    metric_names = (*METRICS["regression"], "deviance")
    ratio = "rate_ratio"
    mean_name = "rate"
    always_robust = True  # real counts vary more than the model allows

    def outcomes(self) -> list[Column]:
        columns = [Column(self.target, "number", minimum=0, outcome=True)]
        if (offset := self.options.offset) is not None:
            fault = (
                "a logarithm, as an offset must be. For a column such as person-years, write "
                "exposure in place of offset."
            )
            columns.append(offset_column(offset, 40, fault))
        if (exposure := self.options.exposure) is not None:
            fault = (
                "an exposure that is zero in some rows. Leave them out with "
                f"[where] {exposure} = {{ above = 0 }}."
            )
            limits = Limits(1e-300, np.inf, fault)
            columns.append(Column(exposure, "number", minimum=0, fit_within=limits))
        return columns

    def offset(self, frame: pl.DataFrame) -> Array:
        offset = super().offset(frame)
        if self.options.offset is not None:
            offset += frame[self.options.offset].to_numpy()
        if self.options.exposure is not None:
            offset += np.log(np.maximum(frame[self.options.exposure].to_numpy(), 1e-300))
        return offset

    def null_model(self, totals: Array) -> NullModel:
        if totals[0] <= 0:
            raise CosiloError(
                f"The target {self.target!r} is zero in every row. Check the [where] filter."
            )
        return NullModel(self.family.link(totals[0] / totals[1]), totals[0] / self.counts.rows)

    def events(self, totals: Array) -> Outcome:
        events = {"stage": f"Events in the rows used: the sum of {self.target}"}
        return Outcome(tables={FLOW: [{**events, "rows": round(float(totals[0]))}]})

    def first_curvatures(self, typical: float, frame: pl.DataFrame) -> Array:
        """A row's curvature is its mean: the overall one at first, and near its count at last."""
        return np.asarray(typical + frame[self.target].to_numpy())

    def scored(self, model: Arrays, eta: Array, y: Array) -> Arrays:
        return super().scored(model, eta, y) | {"loss": np.array(self.family.pieces(eta, y).loss)}

    def metrics(self, sums: Arrays) -> dict[str, float]:
        metrics = super().metrics(sums)
        return metrics | {"deviance": 2 * metrics["loss"]} if metrics else {}
