"""Cox's proportional hazards model, stratified by silo.

Each silo has a baseline hazard of its own, so the log partial likelihood is a sum over silos,

    sum over events i of  x_i b - log sum over j at risk in i's silo of exp(x_j b),

and no event time leaves any of them.
"""

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ...cells.columns import UNIT, Column
from ...evaluation.scores import silo_mean, silo_score
from ...method.study import AnalysisSettings
from ...method.sums import Agreement, Rows
from .checks import listed
from .options import CoxOptions
from .regression import Regression
from .risk_sets import RiskSets, Stratum, latest_first


class Cox(Regression):
    Options = CoxOptions
    default_metric = "c_index"
    ratio = "hazard_ratio"
    evidence = "an event while another patient is at risk"

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        assert isinstance(analysis.model, CoxOptions)
        self.options = analysis.model
        self.efron = self.options.ties == "efron"
        super().__init__(analysis, agreed)

    def outcomes(self) -> list[Column]:
        return self.options.columns()

    def _follow_up(self, frame: pl.DataFrame) -> tuple[Array, Array]:
        return frame[self.options.time].to_numpy(), frame[self.options.event].to_numpy()

    def informs(self, frame: pl.DataFrame) -> bool:
        time, event = self._follow_up(frame)
        first = time[event == 1].min(initial=np.inf)
        return bool(((time > first) | ((time == first) & (event == 0))).any())

    def likelihood(self, state: Arrays, frame: pl.DataFrame) -> Stratum:
        time, event = self._follow_up(frame)
        order = latest_first(time, event)
        x = self.design.matrix(state, frame)
        for term in x.T if frame.height else ():
            term[:] = term[order] - term.mean()  # a stratum ignores a shift; rounding does not
        return Stratum(x, time[order], event[order], frame[UNIT].to_numpy()[order], self.efron)

    def totals(self, frame: pl.DataFrame) -> Array:
        return np.array([frame[self.options.event].to_numpy().sum()])

    def check_outcome(self, state: Arrays) -> None:
        events = round(state["totals"][0])
        if events <= len(self.names) and not self.options.ridge:
            raise CosiloError(
                f"Too few rows with an event: {events} for {len(self.names)} parameters "
                f"({listed(self.names)}). Leave features out, or set ridge in [model]."
            )

    def typical_curvature(self, state: Arrays) -> float:
        return 2 * float(state["totals"][0] / state["rows"])  # twice the mean, for a short step

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        """The log hazard ratio against a patient whose terms are all zero."""
        origin = np.sum(model.get("center", 0.0) * self.estimates(model))
        return pl.DataFrame({"prediction": self.linear_predictor(model, frame) + origin})

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        time, event = self._follow_up(frame)
        order = latest_first(time, event)
        sets = RiskSets(time[order], event[order], self.efron)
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
