"""What generalised linear models share: a family, an offset, and any effects of the sites."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, cast

import numpy as np
import polars as pl
from typing_extensions import TypeVar

from ....core.errors import CosiloError
from ...cells.columns import UNIT, Column, Limits
from ...evaluation.scores import coarse, curves_of, metrics_of, regression_sums
from ...method import Agreement, AnalysisSettings, Array, Arrays, Fit, Outcome, Rows, Sum, Sums
from ...method.rules import Informative, Rule, Terms
from .families import Binomial, Family, Independent, PoissonFamily
from .fixed_sites import BASELINE, FixedSites, profiled
from .likelihood import Likelihood
from .objective import NullModel, Solver
from .options import GlmOptions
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


def offset_column(name: str, limit: float, fault: str) -> Column:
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
            self.refuse_weights('site = "random"', 'Use site = "fixed", which does.')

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
        """The rows that tell of the slopes. Held-out rows all do, under the common intercept."""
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
        return Standardisation(self.mean_name, self._independent, self._unweighted, self._precision)

    def _precision(self, model: Arrays) -> float:
        """The precision of the sites' effects: 0 if they are fixed, and infinite if none."""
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
        frame, weight = self.weighted(model, frame)
        return replace(self._unweighted(model, frame), weight=weight)

    def _unweighted(self, model: Arrays, frame: pl.DataFrame) -> Independent:
        x = self.design.matrix(model, frame, ones=self.intercept)
        y = frame[self.target].to_numpy() - model.get("target_center", 0.0)
        y /= model.get("target_scale", 1.0)
        return Independent(self.family, x, y, self.offset(frame), frame[UNIT].to_numpy())

    def likelihoods(self, model: Arrays, rows: Rows) -> Iterator[Likelihood]:
        """The likelihood in slices. Making their terms again is cheap, and halves the memory."""
        if self.sites:  # its intercept depends on all of its rows
            return super().likelihoods(model, rows)
        return (self.likelihood(model, part) for part in self.slices(rows.train))

    def totals(self, frame: pl.DataFrame) -> Array:
        """The target's sum, and the exposure over which it arose."""
        exposure = PoissonFamily().mean(self.offset(frame)).sum()
        return np.array([frame[self.target].to_numpy().sum(), exposure])

    def small_sample(self, rows: int, units: int, parameters: int) -> float:
        if self.weighting:
            return units / (units - 1)  # as R's `survey`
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
        """The metrics, rounded if a ridge or stated steps let the analyst move the model."""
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
