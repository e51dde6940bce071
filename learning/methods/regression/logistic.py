"""Logistic regression."""

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ...cells.columns import Column, binary_outcome, one_class
from ...evaluation.scores import METRICS, binary_sums
from ...method import Agreement, AnalysisSettings, Array, Arrays
from .families import Binomial
from .firth import Firth
from .glm import Glm, offset_column
from .objective import NullModel, Solver
from .options import LogisticOptions


class Logistic(Glm[LogisticOptions]):
    family = Binomial()
    default_metric = "auroc"
    metric_names = METRICS["binary"]
    ratio = "odds_ratio"
    mean_name = "risk"

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        if self.options.firth:
            self.refuse_a_start("firth")
            self.refuse_weights("firth")
            if self.options.site:
                raise CosiloError("firth and site do not go together. Remove one of them.")

    def needs_exact_fit(self) -> list[str]:
        keys = [key for key in ("firth", "offset") if getattr(self.options, key)]
        return super().needs_exact_fit() + keys

    def separation_remedy(self) -> str:
        if self.options.firth or self.weighting or not self.has_errors:
            return super().separation_remedy()
        instead = " in place of site" * bool(self.options.site)
        return f"Set firth = true in [model]{instead}. Or: {super().separation_remedy()}"

    def exact_solver(self) -> Solver:
        if self.options.firth:
            return Firth(self.all_rows, self.training.rounds)
        return super().exact_solver()

    def outcomes(self) -> list[Column]:
        columns = [binary_outcome(self.target, self.options.positive, self.options.negative)]
        if (offset := self.options.offset) is not None:
            fault = "log odds, as an offset must be. Take the logit of a risk."
            columns.append(offset_column(offset, 20, fault))
        return columns

    def offset(self, frame: pl.DataFrame) -> Array:
        name = self.options.offset
        return super().offset(frame) if name is None else frame[name].to_numpy()

    def totals(self, frame: pl.DataFrame) -> Array:
        events = frame[self.target].to_numpy().sum()
        return np.array([events, frame.height, self.offset(frame).sum()])

    def check_information(self, inverse: Array) -> None:
        """An offset can make all but a few rows certain, so that the fit is of those alone.

        A row adds at most a quarter to the information on a scaled term.
        """
        typical = np.diag(np.linalg.inv(inverse)).mean() if self.options.offset else np.inf
        if self.agreed.checks and typical < self.agreed.min_cell / 4:
            raise CosiloError(
                "The offset leaves the outcome in doubt for too few patients (min_cell), and the "
                "fit could give them away. Check that it holds log odds, or remove it."
            )

    def null_model(self, totals: Array) -> NullModel:
        if round(totals[0]) in (0, round(totals[1])):
            raise one_class(self.target)
        # The most that the curvature can be, so the first step cannot overshoot.
        return NullModel(self.family.link(totals[0] / totals[1]) - totals[2] / totals[1], 0.25)

    def scored(self, model: Arrays, eta: Array, y: Array) -> Arrays:
        return binary_sums(eta, y, model)
