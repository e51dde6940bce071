"""Cox's proportional hazards model, stratified by silo.

Each silo has a baseline hazard of its own, and one for each level of any `strata`. So the log
partial likelihood is a sum over silos,

    sum over events i of  x_i b - log sum over j at risk in i's stratum of exp(x_j b),

and no event time leaves any of them.
"""

import math
from functools import cached_property
from typing import cast

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ....core.settings import listed
from ...cells.columns import UNIT, Column, exactly
from ...evaluation.scores import silo_mean, silo_score
from ...features.frame_cache import FrameCache
from ...method import Agreement, AnalysisSettings, Array, Arrays, Fit, Outcome, Rows, Sum, Sums
from ...method.rules import Censored, Group, Informative, Reported, Rule
from .absolute_risk import AbsoluteRisk, Predicted, risks
from .cox_options import CoxOptions
from .fixed_sites import BASELINE
from .objective import NullModel
from .proportional_hazards import MOST_TERMS, ProportionalHazards
from .regression import Regression
from .risk_sets import RiskSets, Strata, Stratum
from .strata import FollowUp, Stratification

_COMPETING = "weights.competing"  # in a model, for the competing events
_LATEST = 1e30  # keeps the sum of the times within the ring


class Cox(Regression[CoxOptions]):
    default_metric = "c_index"
    metric_names = ("loss", "c_index", "c_index_silo_mean")
    ratio = "hazard_ratio"
    stratified = True

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        options = cast(CoxOptions, analysis.model.read_as(CoxOptions))
        crossed = (name for names in options.crossed([*analysis.features]) for name in names)
        for name in {options.treatment, *options.subgroups, *crossed} & {*options.strata}:
            raise CosiloError(
                f"{name!r} is in strata, and so has no terms for an interaction, a treatment or "
                "subgroups. Take it out of strata, or fit each stratum with a [where] of its own."
            )
        super().__init__(analysis, agreed)
        if options.risk_at and not self.exact:
            raise CosiloError('risk_at needs the exact fit. Remove it, or set strategy = "newton".')
        if options.risk_at:
            self.refuse_weights("risk_at", 'For weighted risks, add a kind = "survival".')
        self._of_competing = False  # whether it is only the model of the competing events
        self._follow_up, self._efron = FrameCache(self._sorted), options.ties == "efron"

    @cached_property
    def strata(self) -> Stratification:
        return Stratification(self.analysis.features, self.options.strata)

    @cached_property
    def _rivals(self) -> "list[Cox]":
        """If risks need it, the model of the same terms for all the competing events together."""
        if not (self.options.risk_at and self.options.competing):
            return []
        plain = {"risk_at": (), "treatment": None, "subgroups": (), "robust": False}
        options = self.analysis.model.model_copy(update=plain)
        rival = Cox(self.analysis.model_copy(update={"model": options}), self.agreed)
        rival._of_competing = True
        return [rival]

    def outcomes(self) -> list[Column]:
        (time, event, *entries), entry = self.options.columns(), self.options.entry
        # Age at entry may be a term as well, and is then read as a feature.
        is_own = entry not in (time.name, event.name)
        feature = self.analysis.features.get(entry) if entry and is_own else None
        if feature and feature.levels:
            raise CosiloError(
                f"entry: {entry!r} must be a number. Remove its levels in [features]."
            )
        return [time, event, *(() if feature else entries), *self.strata.columns]

    def _events(self) -> pl.Expr:
        codes = exactly(self.options.event)
        return codes > 1 if self._of_competing else codes == 1

    def _sorted(self, frame: pl.DataFrame) -> FollowUp:
        return self.strata.sorted(frame, self.options.time, self._events(), self.options.entry)

    def rules(self) -> list[Rule]:
        options, remedy = self.options, "Check the outcome's coding, or add silos."
        rules = [*super().rules(), Censored(options.event), *self.strata.groups()]
        for model, what in zip([self, *self._rivals], ("an", "a competing"), strict=False):
            what = f"{what} event while another patient is at risk"
            rules.append(Informative(what, remedy, model._informative))
        rules += [Group("The competing event", rival._events()) for rival in self._rivals]
        if options.risk_at:  # under a name of its own, which leaves the grid of curves free
            rules.append(Reported(f"risk by {options.time}", options.risk_at, accumulates=True))
        return rules

    def _informative(self, frame: pl.DataFrame, rows: Rows) -> pl.DataFrame:
        compared = any(sets.pairs for sets in self._follow_up(frame).sets(self._efron))
        return frame if compared else frame.clear()

    def likelihood(self, model: Arrays, frame: pl.DataFrame) -> Strata:
        frame, weight = self.weighted(model, frame)
        rows, x, parts = self._follow_up(frame), self.design.matrix(model, frame), []
        units = frame[UNIT].to_numpy()[rows.order]
        for term in x.T:
            term[:] = term[rows.order]
        for span in rows.spans:
            time, event, entry = rows.of(span)
            x[span] -= x[span].sum(axis=0) / max(len(time), 1)  # only rounding notices a shift
            own = None if weight is None else weight[rows.order[span]]
            parts.append(Stratum(x[span], time, event, units[span], self._efron, entry, own))
        return Strata(x, units, parts)

    def _strata_of(self, model: Arrays, rows: Rows) -> Strata:
        strata = self.likelihood_of(model, rows)
        assert isinstance(strata, Strata)
        return strata

    def _predictors(self, model: Arrays, rows: Rows) -> list[Predicted]:
        """Each stratum, with a linear predictor that is on the same scale in all silos."""
        follow_up = self._follow_up(rows.train)
        eta = self._eta(model, rows.train)[follow_up.order]
        parts = zip(self._strata_of(model, rows).parts, follow_up.spans, strict=True)
        return [Predicted(part, eta[span]) for part, span in parts]

    def _eta(self, model: Arrays, frame: pl.DataFrame) -> Array:
        weights = model[_COMPETING if self._of_competing else "weights"]
        return self.linear_predictor(model | {"weights": weights}, frame)

    def totals(self, frame: pl.DataFrame) -> Array:
        """The events, and the sum of their times if the test of proportional hazards needs it."""
        times = frame.select(exactly(self.options.time).filter(self._events())).to_numpy()
        return np.array([len(times), np.minimum(times, _LATEST).sum() * self._tested])

    def null_model(self, totals: Array) -> NullModel:
        events = round(totals[0])
        if events <= len(self.names) and not self.options.ridge:
            raise CosiloError(
                f"Too few rows with an event: {events} for {len(self.names)} parameters "
                f"({listed(self.names)}). Leave features out, or set ridge in [model]."
            )
        self._typical = float(totals[1] / max(events, 1))
        return NullModel(0.0, 2 * events / self.counts.rows)  # twice the mean, for a short step

    @property
    def _tested(self) -> bool:
        return self.has_errors and len(self.names) <= MOST_TERMS

    def fit_sums(self) -> list[Sum]:
        sums, times = super().fit_sums(), np.array(self.options.risk_at)
        for rival in self._rivals:
            for step in rival.solving_sums():
                step.set_aside("competing", "for the competing events")
                sums.append(step)
        causes = [model._predictors for model in (self, *self._rivals)]
        self._risk = AbsoluteRisk(times, self.strata.labels, causes, self.agreed)
        self._test = ProportionalHazards(self._strata_of, self.agreed.checks, self.weighting)
        return sums + self._risk.sums * bool(len(times)) + [self._test.sum] * self._tested

    def _with_risks(self, fit: Fit) -> Sums[Fit]:
        model = fit.model
        for rival in self._rivals:
            rival.counts = self.counts
            try:
                model = model | {_COMPETING: (yield from rival.solving.run()).model["weights"]}
            except CosiloError as error:
                raise CosiloError(f"risk_at fits the competing events too. {error}") from None
        baseline = yield from self._risk.run(model, self.counts.times or ())
        outcome = fit.outcome | self._risk.outcome(baseline, self._origin(model))
        return Fit(outcome, model | {BASELINE: baseline})

    def _blocks(self) -> dict[str, Array]:
        """The places of each feature's terms, and of each interaction's."""
        design, blocks, start = self.design, {}, 0
        for columns in [[column] for column in design.columns] + design.interactions:
            size = math.prod(len(design.names_of(column)) for column in columns)
            blocks[":".join(c.name for c in columns)] = np.arange(start, start := start + size)
        return blocks

    def finished(self, fit: Fit, null: NullModel) -> Sums[Fit]:
        options, model = self.options, fit.model
        if options.competing:
            others = " or ".join(options.competing)
            note = f"The hazards are cause-specific: {options.event} = {others} counts as censored."
            fit |= Outcome(notes=[note])
        if options.risk_at:
            fit = yield from self._with_risks(fit)
        if self._tested:
            fit |= yield from self._test.run(
                model, self._typical, self._blocks(), self.solved.weighed
            )
        elif self.has_errors:
            note = f"Proportional hazards are tested only in models of up to {MOST_TERMS} terms."
            fit |= Outcome(notes=[note])
        return fit

    def _origin(self, model: Arrays) -> float:
        return float(np.sum(model.get("center", 0.0) * self.estimates(model)))

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        """The log hazard ratio against a patient whose terms are all zero, and any risks."""
        eta = self.linear_predictor(model, frame)
        columns = {"prediction": eta + self._origin(model)}
        if times := self.options.risk_at:
            etas = [eta, *(rival._eta(model, frame) for rival in self._rivals)]
            found = risks(model, self.strata.codes(frame), etas)
            columns |= {f"risk_{time:.15g}": found[:, i] for i, time in enumerate(times)}
        return pl.DataFrame(columns, nan_to_null=True)

    def _scores(self, sets: list[RiskSets], frame: pl.DataFrame, eta: Array) -> Arrays:
        """The summed loss and the concordant pairs. `eta` is in the order of the `FollowUp`."""
        strata = list(zip(sets, self._follow_up(frame).spans, strict=True))
        concordant, pairs = np.sum([own.concordance(eta[span]) for own, span in strata], axis=0)
        return {
            "rows": np.array(len(eta)),
            "loss": np.array(sum(own.pieces(eta[span]).loss for own, span in strata)),
            "pairs": np.array([concordant, pairs], np.int64),
            "silo_c_index": silo_score(concordant / pairs if pairs else None),
        }

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        rows, eta = self._follow_up(frame), self.linear_predictor(model, frame)
        return self._scores(rows.sets(self._efron), frame, eta[rows.order])

    def training_score(self, model: Arrays, rows: Rows) -> Arrays:
        strata = self._strata_of(model, rows)
        sets = [part.sets for part in strata.parts]
        return self._scores(sets, rows.train, strata.x @ model["weights"])

    def metrics(self, sums: Arrays) -> dict[str, float]:
        concordant, pairs = sums["pairs"]
        if not pairs:
            return {}
        metrics = {"loss": float(sums["loss"] / sums["rows"]), "c_index": float(concordant / pairs)}
        return metrics | silo_mean("c_index", sums["silo_c_index"])
