"""Linear, logistic and Poisson regression."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, cast

import numpy as np
import polars as pl
from typing_extensions import TypeVar

from ....core.errors import CosiloError
from ...cells.columns import UNIT, Column, Limits, binary_outcome
from ...evaluation.scores import (
    METRICS,
    binary_sums,
    coarse,
    curves_of,
    metrics_of,
    regression_sums,
)
from ...method import Agreement, AnalysisSettings, Array, Arrays, Fit, Outcome, Rows, Sum, Sums
from ...method.outcome import FLOW
from ...method.rules import Informative, Rule, Terms
from .families import Binomial, Family, Gaussian, Independent, PoissonFamily
from .firth import Firth
from .fixed_sites import BASELINE, FixedSites, profiled
from .likelihood import Likelihood
from .objective import NullModel, Solver
from .options import GlmOptions, LogisticOptions, PoissonOptions
from .random_sites import Marginal, Reml, integrated, products
from .regression import Regression
from .site_effect import SiteEffect
from .standardisation import Standardisation
from .variance import VARIANCE

Linked = TypeVar("Linked", bound=GlmOptions, default=GlmOptions, covariant=True)
_FIXED = (
    "Adjusted for site, with an intercept for each silo that stays there. The scores, and "
    "predictions made elsewhere, use one common intercept."
)
_RANDOM = (
    "Adjusted for site, with a random intercept for each silo that stays there. The scores, and "
    "predictions made elsewhere, are for a site of average intercept."
)


def _offset_column(name: str, limit: float, fault: str) -> Column:
    fault = f"a value too large to be {fault}"
    return Column(name, "number", fit_within=Limits(-limit, limit, fault))


class Glm(Regression[Linked]):
    family: Family
    mean_name: ClassVar[str | None] = None  # of the outcome's mean, where that is not linear
    score_outcome = staticmethod(curves_of)

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        site = self.options.site
        self.sites = FixedSites(self._independent) if site == "fixed" else None
        self.random = site == "random"
        if site and (analysis.privacy or not self.exact):
            raise CosiloError(
                'site needs the exact fit: strategy = "newton", and no [privacy]. '
                "Remove site, or the other setting."
            )
        if site and not self.options.intercept:
            raise CosiloError("site gives each silo an intercept. Remove intercept = false.")
        if self.random:
            self.refuse_a_start('site = "random"')

    def needs_exact_fit(self) -> list[str]:
        return super().needs_exact_fit() + ['site = "random"'] * (self.options.site == "random")

    @property
    def has_sites(self) -> bool:
        return self.options.site is not None

    def rules(self) -> list[Rule]:
        remedy = "Remove site from [model], or add silos."
        evidence = Informative("outcomes that differ between its rows", remedy, self._informative)
        weights = self._weights if len(self.outcomes()) > 1 else None
        rules = [
            replace(r, weights=weights) if isinstance(r, Terms) else r for r in super().rules()
        ]
        return rules + [evidence] * bool(self.sites)

    def _informative(self, frame: pl.DataFrame, rows: Rows) -> pl.DataFrame:
        """Held-out rows are scored with the common intercept, so they all count."""
        y = frame[self.target].to_numpy()
        tells = frame is rows.test or (len(y) > 1 and self.family.has_intercept(y))
        return frame if tells else frame.clear()

    def solving_sums(self) -> list[Sum]:
        return ([self.sites.count] if self.sites else []) + super().solving_sums()

    def fit_sums(self) -> list[Sum]:
        return super().fit_sums() + ([self.sites.common] if self.sites else [])

    def standardisation(self) -> Standardisation | None:
        if self.mean_name is None:
            return None
        return Standardisation(self.mean_name, self._independent, self._precision)

    def _precision(self, model: Arrays) -> float:
        """That of the sites' effects about zero."""
        return 1 / float(model[VARIANCE]) if self.random else 0.0 if self.sites else np.inf

    def all_rows(self, model: Arrays, rows: Rows) -> Independent:
        """The silo's likelihood, for a model without fixed sites."""
        return cast(Independent, self.likelihood_of(model, rows))

    def _site_effect(self, model: Arrays, rows: Rows) -> SiteEffect:
        return SiteEffect(self.all_rows(model, rows), model["weights"], self._precision(model))

    def _marginal(self, model: Arrays, rows: Rows) -> Arrays:
        site, has_rows = self._site_effect(model, rows), rows.train.height > 0
        if has_rows and self.subgroup is None:
            rows.local[BASELINE] = np.array(site.value)
        sums = products(site) if self.has_dispersion else integrated(site)
        return sums | {"sites": np.array(has_rows, np.int64)}

    def exact_solver(self) -> Solver:
        if not self.random:
            return super().exact_solver()
        return (Reml if self.has_dispersion else Marginal)(self._marginal, self.training.rounds)

    def unit_scores(self, model: Arrays, rows: Rows) -> tuple[Array, Array]:
        if not self.random:
            return super().unit_scores(model, rows)
        scores, units = self._site_effect(model, rows).scores(float(model["dispersion"]))
        return scores[:, :-1], units

    def within_silo(self, model: Arrays, rows: Rows) -> Likelihood:
        own = self.all_rows(model, rows)
        return profiled(own) if self.random else own

    def absorbed(self) -> Sums[int]:
        return int((yield from self.sites.count())["sites"]) if self.sites else 0

    def finished(self, fit: Fit, null: NullModel) -> Sums[Fit]:
        if self.random:
            model = fit.model
            deviation = np.sqrt(model[VARIANCE] * model["dispersion"] * ~model["is_zero"])
            metrics = {"site_sd": float(deviation * model.get("target_scale", 1.0))}
            return fit | Outcome(metrics=metrics, notes=[_RANDOM])
        if self.sites is None:
            return fit
        model = yield from self.sites.with_baseline(fit.model, float(null.intercept))
        return Fit(fit.outcome | Outcome(notes=[_FIXED]), model)

    @cached_property
    def target(self) -> str:
        return self.options.target

    def offset(self, frame: pl.DataFrame) -> Array:
        return np.zeros(frame.height)

    def _weights(self, frame: pl.DataFrame) -> Array:
        """A row weighs in the fit as its variance does, which an offset can steer."""
        offset = self.offset(frame)
        return np.asarray(self.family.mean(offset + 0.5) - self.family.mean(offset - 0.5))

    def likelihood(self, model: Arrays, frame: pl.DataFrame) -> Independent:
        rows = self._independent(model, frame)
        return profiled(rows) if self.sites else rows

    def _independent(self, model: Arrays, frame: pl.DataFrame) -> Independent:
        x = self.design.matrix(model, frame, ones=self.intercept)
        y = frame[self.target].to_numpy() - model.get("target_center", 0.0)
        y /= model.get("target_scale", 1.0)
        return Independent(self.family, x, y, self.offset(frame), frame[UNIT].to_numpy())

    def likelihoods(self, model: Arrays, rows: Rows) -> Iterator[Likelihood]:
        """Making the terms again in slices costs little, and halves a silo's memory."""
        if self.sites:  # its intercept depends on all of its rows
            return super().likelihoods(model, rows)
        return (self.likelihood(model, part) for part in self.slices(rows.train))

    def totals(self, frame: pl.DataFrame) -> Array:
        """The target's sum, and the exposure over which it arose."""
        exposure = PoissonFamily().mean(self.offset(frame)).sum()
        return np.array([frame[self.target].to_numpy().sum(), exposure])

    def small_sample(self, rows: int, units: int, parameters: int) -> float:
        return units / (units - 1) * (rows - 1) / (rows - parameters)  # as statsmodels

    def _whole(self, model: Arrays, frame: pl.DataFrame, eta: Array) -> Array:
        """The linear predictor in the target's own units, with the offset."""
        eta = eta + model.get(f"local.{BASELINE}", model.get(BASELINE, 0.0))
        whole: Array = eta * model.get("target_scale", 1.0) + model.get("target_center", 0.0)
        return whole + self.offset(frame)

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        eta = self._whole(model, frame, self.linear_predictor(model, frame))
        return pl.DataFrame({"prediction": self.family.mean(eta)})

    def scored(self, model: Arrays, eta: Array, y: Array) -> Arrays:
        return regression_sums(self.family.mean(eta), y, model.get("target_center", 0.0))

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        eta = self._whole(model, frame, self.linear_predictor(model, frame))
        return self.scored(model, eta, frame[self.target].to_numpy())

    def scored_rows(self, model: Arrays, frame: pl.DataFrame, rows: Rows) -> tuple[Array, Array]:
        eta = self._whole(model, frame, self.linear_predictor(model, frame))
        scores = eta if isinstance(self.family, Binomial) else self.family.mean(eta)
        center, scale = model.get("target_center", 0.0), model.get("target_scale", 1.0)
        return (scores - center) / scale, (frame[self.target].to_numpy() - center) / scale

    def metrics(self, sums: Arrays) -> dict[str, float]:
        """A ridge, or steps of a stated size or start, move the model as the analyst likes."""
        metrics, training, least = metrics_of(sums), self.training, self.agreed.min_cell
        aimed = self.has_start or training.learning_rate or training.server_learning_rate
        if self.options.ridge and self.exact and least > 1:  # or a few give a level's loss
            metrics = {n: v if "auroc" in n else float(f"{v:.3g}") for n, v in metrics.items()}
        if metrics and (self.options.ridge or (aimed and not self.exact)) and least > 1:
            return coarse(metrics, least / float(sums["rows"]))
        return metrics

    def training_score(self, model: Arrays, rows: Rows) -> Arrays:
        eta = self._whole(model, rows.train, self.likelihood_of(model, rows).x @ model["weights"])
        return self.scored(model, eta, rows.train[self.target].to_numpy())


class Linear(Glm[GlmOptions]):
    family = Gaussian()
    default_metric = "rmse"
    metric_names = METRICS["regression"]
    has_dispersion = True

    def outcomes(self) -> list[Column]:
        return [Column(self.target, "number", outcome=True)]

    def null_model(self, totals: Array) -> NullModel:
        return NullModel(0.0, 1.0)  # the target is standardised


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
            if self.options.site:
                raise CosiloError("firth and site do not go together. Remove one of them.")

    def needs_exact_fit(self) -> list[str]:
        keys = [key for key in ("firth", "offset") if getattr(self.options, key)]
        return super().needs_exact_fit() + keys

    def separation_remedy(self) -> str:
        if self.options.firth or not self.has_errors:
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
            columns.append(_offset_column(offset, 20, fault))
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
            raise CosiloError(
                f"The target {self.target!r} has only one class in all silos together. "
                "Check positive in [model], and the [where] filter."
            )
        # The most that the curvature can be, so the first step cannot overshoot.
        return NullModel(self.family.link(totals[0] / totals[1]) - totals[2] / totals[1], 0.25)

    def scored(self, model: Arrays, eta: Array, y: Array) -> Arrays:
        return binary_sums(eta, y, model)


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
            columns.append(_offset_column(offset, 40, fault))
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
