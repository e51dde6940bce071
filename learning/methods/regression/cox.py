"""Cox's proportional hazards model, stratified by silo.

Each silo has a baseline hazard of its own, so the log partial likelihood is a sum over silos,

    sum over events i of  x_i b - log sum over j at risk in i's silo of exp(x_j b),

and no event time leaves any of them.
"""

from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl
from pydantic import Field

from ....core.errors import CosiloError
from ....core.settings import listed
from ...cells.columns import UNIT, Column
from ...evaluation.scores import silo_mean, silo_score
from ...features.follow_up import FollowUpOptions
from ...features.frame_cache import FrameCache
from ...features.ties import tied
from ...method import Array, Arrays, Rows
from ...method.rules import Informative, Rule
from .objective import NullModel
from .options import RegressionOptions
from .regression import Regression
from .risk_sets import RiskSets, Stratum, latest_first


class CoxOptions(RegressionOptions, FollowUpOptions):
    ties: Literal["efron", "breslow"] = Field(
        "efron", description="How events at the same time are handled."
    )


class Cox(Regression[CoxOptions]):
    default_metric = "c_index"
    metric_names = ("loss", "c_index", "c_index_silo_mean")
    ratio = "hazard_ratio"
    stratified = True

    def outcomes(self) -> list[Column]:
        return self.options.columns()

    @cached_property
    def _times(self) -> FrameCache[Array]:
        name = self.options.time
        return FrameCache(lambda frame: tied(frame[name].to_numpy()))

    def _follow_up(self, frame: pl.DataFrame) -> tuple[Array, Array]:
        return self._times(frame), frame[self.options.event].to_numpy()

    def rules(self) -> list[Rule]:
        what = "an event while another patient is at risk"
        evidence = Informative(what, "Check the outcome's coding, or add silos.", self._informative)
        return [*super().rules(), evidence]

    def _informative(self, frame: pl.DataFrame, rows: Rows) -> pl.DataFrame:
        time, event = self._follow_up(frame)
        first = time[event == 1].min(initial=np.inf)
        outlived = (time > first) | ((time == first) & (event == 0))
        return frame if outlived.any() else frame.clear()

    def likelihood(self, model: Arrays, frame: pl.DataFrame) -> Stratum:
        time, event = self._follow_up(frame)
        order = latest_first(time, event)
        x = self.design.matrix(model, frame)
        for term in x.T if frame.height else ():
            term[:] = term[order] - term.mean()  # a stratum ignores a shift; rounding does not
        units, efron = frame[UNIT].to_numpy()[order], self.options.ties == "efron"
        return Stratum(x, time[order], event[order], units, efron)

    def totals(self, frame: pl.DataFrame) -> Array:
        return np.array([frame[self.options.event].to_numpy().sum()])

    def null_model(self, totals: Array) -> NullModel:
        events = round(totals[0])
        if events <= len(self.names) and not self.options.ridge:
            raise CosiloError(
                f"Too few rows with an event: {events} for {len(self.names)} parameters "
                f"({listed(self.names)}). Leave features out, or set ridge in [model]."
            )
        return NullModel(0.0, 2 * events / self.counts.rows)  # twice the mean, for a short step

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        """The log hazard ratio against a patient whose terms are all zero."""
        origin = np.sum(model.get("center", 0.0) * self.estimates(model))
        return pl.DataFrame({"prediction": self.linear_predictor(model, frame) + origin})

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        time, event = self._follow_up(frame)
        order = latest_first(time, event)
        sets = RiskSets(time[order], event[order], self.options.ties == "efron")
        return _sums(sets, self.linear_predictor(model, frame)[order])

    def training_score(self, model: Arrays, rows: Rows) -> Arrays:
        stratum = self.likelihood_of(model, rows)
        assert isinstance(stratum, Stratum)
        return _sums(stratum.sets, stratum.x @ model["weights"])

    def metrics(self, sums: Arrays) -> dict[str, float]:
        concordant, pairs = sums["pairs"]
        if not pairs:
            return {}
        metrics = {"loss": float(sums["loss"] / sums["rows"]), "c_index": float(concordant / pairs)}
        return metrics | silo_mean("c_index", sums["silo_c_index"])


def _sums(sets: RiskSets, eta: Array) -> Arrays:
    concordant, pairs = sets.concordance(eta)
    return {
        "rows": np.array(len(eta)),
        "loss": np.array(sets.pieces(eta).loss),
        "pairs": np.array([concordant, pairs], np.int64),
        "silo_c_index": silo_score(concordant / pairs if pairs else None),
    }
