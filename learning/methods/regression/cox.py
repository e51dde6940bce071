"""Cox's proportional hazards model, stratified by silo.

Each silo has a baseline hazard of its own, and one for each level of any `strata`. So the log
partial likelihood is a sum over silos,

    sum over events i of  x_i b - log sum over j at risk in i's stratum of exp(x_j b),

and no event time leaves any of them.
"""

import math
import operator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, product
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field, field_validator

from ....core.errors import CosiloError
from ....core.settings import listed, suggestion
from ...cells.columns import UNIT, Column, exactly
from ...evaluation.scores import silo_mean, silo_score
from ...features.follow_up import FollowUpOptions, Several
from ...features.frame_cache import FrameCache
from ...features.ties import tied
from ...method import Agreement, AnalysisSettings, Array, Arrays, Fit, Outcome, Rows, Sum, Sums
from ...method.rules import Censored, Group, Informative, Reported, Rule
from .absolute_risk import AbsoluteRisk, risks
from .fixed_sites import BASELINE
from .objective import NullModel
from .options import RegressionOptions
from .proportional_hazards import MOST_TERMS, ProportionalHazards
from .regression import Regression
from .risk_sets import RiskSets, Strata, Stratum, latest_first

MAX_STRATA = 200
_LATEST = 1e30  # keeps the sum of the times within the ring


class CoxOptions(RegressionOptions, FollowUpOptions):
    ties: Literal["efron", "breslow"] = Field(
        "efron", description="How events at the same time are handled."
    )
    entry: str | None = Field(
        None,
        exclude_if=lambda entry: entry is None,
        description="The column with the time after which a row is at risk.",
    )
    strata: Several = Field(
        (),
        max_length=8,
        exclude_if=operator.not_,
        description="Features with levels that get a baseline hazard each, and no coefficient.",
    )
    risk_at: tuple[float, ...] = Field(
        (),
        max_length=20,
        exclude_if=operator.not_,
        description="The times by which the model predicts the absolute risk of the event.",
    )

    @field_validator("risk_at")
    @classmethod
    def _rising(cls, times: tuple[float, ...]) -> tuple[float, ...]:
        if any(a >= b for a, b in pairwise((0, *times))):
            raise ValueError("list times above 0, in rising order and without repeats")
        return times


class _FollowUp(NamedTuple):
    """A frame's rows by stratum, and within one in the order of `latest_first`."""

    order: Array
    spans: list[slice]  # of that order, one for each stratum
    time: Array
    event: Array
    entry: Array | None

    def of(self, span: slice) -> tuple[Array, Array, Array | None]:
        return self.time[span], self.event[span], None if self.entry is None else self.entry[span]

    def sets(self, efron: bool) -> list[RiskSets]:
        return [RiskSets(t, event, efron, entry) for t, event, entry in map(self.of, self.spans)]


class Cox(Regression[CoxOptions]):
    default_metric = "c_index"
    metric_names = ("loss", "c_index", "c_index_silo_mean")
    ratio = "hazard_ratio"
    stratified = True

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        options = self.options
        if options.risk_at and not self.exact:
            raise CosiloError('risk_at needs the exact fit. Remove it, or set strategy = "newton".')
        if options.risk_at and options.competing:
            raise CosiloError(
                "risk_at cannot be used with competing, since this model alone would overstate "
                'the risk. Remove it, and take the risks from kind = "survival" with competing.'
            )
        levels = [[f"{c.name}={level}" for level in c.levels] for c in self._strata]
        if math.prod(map(len, levels)) > MAX_STRATA:
            raise CosiloError(
                f"strata: the limit is {MAX_STRATA} combinations of levels. Merge some, or leave "
                "a column out."
            )
        self._labels = [", ".join(cell) or "overall" for cell in product(*levels)]
        self._follow_up, self._efron = FrameCache(self._sorted), options.ties == "efron"

    @cached_property
    def _strata(self) -> list[Column]:
        features, columns = self.analysis.features, []
        for name in self.options.strata:
            if name not in features:
                hint = suggestion(name, features)
                raise CosiloError(f"strata: {name!r} is not in [features]; add it there, or {hint}")
            if len(features[name].levels) < 2:
                raise CosiloError(
                    f"strata: {name!r} must list two or more levels in [features], such as [0, 1]."
                )
            columns.append(Column(name, "level", features[name].levels, features[name].merge))
        return columns

    def outcomes(self) -> list[Column]:
        (time, event), entry = self.options.columns(), self.options.entry
        entries = [] if entry is None else [replace(time, name=entry)]
        return [replace(time, after=entry), event, *entries, *self._strata]

    def _stratum(self) -> pl.Expr:
        """Each row's place among `_labels`."""
        code = pl.repeat(0, pl.len())
        for column in self._strata:
            code = code * len(column.levels) + exactly(column.name)
        return code

    def _sorted(self, frame: pl.DataFrame) -> _FollowUp:
        options, entry = self.options, None
        time, event = frame[options.time].to_numpy(), frame[options.event].to_numpy() == 1
        if options.entry is None:
            time = tied(time)
        else:
            time, entry = np.split(tied(np.append(time, frame[options.entry].to_numpy())), 2)
            entry = np.minimum(entry, np.nextafter(time, -np.inf))  # tying must not empty a row
        order, ends = latest_first(time, event), [0, frame.height]
        if self._strata:
            codes = frame.select(self._stratum()).to_series().to_numpy()
            order = order[np.argsort(codes[order], kind="stable")]
            ends = np.searchsorted(codes[order], np.arange(len(self._labels) + 1)).tolist()
        spans, entry = [slice(*e) for e in pairwise(ends)], None if entry is None else entry[order]
        return _FollowUp(order, spans, time[order], event[order], entry)

    def rules(self) -> list[Rule]:
        options, what = self.options, "an event while another patient is at risk"
        evidence = Informative(what, "Check the outcome's coding, or add silos.", self._informative)
        rules = [*super().rules(), evidence, Censored(options.event)]
        for code, label in enumerate(self._labels if len(self._strata) > 1 else ()):
            rules.append(Group(f"The stratum {label!r}", self._stratum() == code))
        if options.risk_at:  # under a name of its own, which leaves the grid of curves free
            rules.append(Reported(f"risk by {options.time}", options.risk_at))
        return rules

    def _informative(self, frame: pl.DataFrame, rows: Rows) -> pl.DataFrame:
        compared = any(sets.pairs for sets in self._follow_up(frame).sets(self._efron))
        return frame if compared else frame.clear()

    def likelihood(self, model: Arrays, frame: pl.DataFrame) -> Strata:
        rows, x, parts = self._follow_up(frame), self.design.matrix(model, frame), []
        units = frame[UNIT].to_numpy()[rows.order]
        for term in x.T:
            term[:] = term[rows.order]
        for span in rows.spans:
            time, event, entry = rows.of(span)
            x[span] -= x[span].sum(axis=0) / max(len(time), 1)  # only rounding notices a shift
            parts.append(Stratum(x[span], time, event, units[span], self._efron, entry))
        return Strata(x, units, parts)

    def _strata_of(self, model: Arrays, rows: Rows) -> Strata:
        strata = self.likelihood_of(model, rows)
        assert isinstance(strata, Strata)
        return strata

    def _predictors(self, model: Arrays, rows: Rows) -> list[tuple[Stratum, Array]]:
        """Each stratum, with a linear predictor that is on the same scale in all silos."""
        follow_up = self._follow_up(rows.train)
        eta = self.linear_predictor(model, rows.train)[follow_up.order]
        parts = zip(self._strata_of(model, rows).parts, follow_up.spans, strict=True)
        return [(part, eta[span]) for part, span in parts]

    def totals(self, frame: pl.DataFrame) -> Array:
        """The events, and the sum of their times if the test of proportional hazards needs it."""
        times = frame[self.options.time].filter(frame[self.options.event] == 1).to_numpy()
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
        return self.exact and not self.options.ridge and len(self.names) <= MOST_TERMS

    def fit_sums(self) -> list[Sum]:
        times = np.array(self.options.risk_at)
        self._test = ProportionalHazards(self._strata_of, self.agreed.checks)
        self._risk = AbsoluteRisk(times, self._labels, self._predictors, self.agreed)
        return (
            super().fit_sums()
            + self._risk.sums * bool(len(times))
            + [self._test.sum] * self._tested
        )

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
            baseline = yield from self._risk.run(model, self.counts.times or ())
            fit |= self._risk.outcome(baseline, self._origin(model))
            fit = replace(fit, model=model | {BASELINE: baseline})
        if self._tested:
            fit |= yield from self._test.run(model, self._typical, self._blocks())
        elif self.exact and not options.ridge:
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
            found = risks(model, frame.select(self._stratum()).to_series().to_numpy(), eta)
            columns |= {f"risk_{time:.15g}": found[:, i] for i, time in enumerate(times)}
        return pl.DataFrame(columns, nan_to_null=True)

    def _scores(self, sets: list[RiskSets], frame: pl.DataFrame, eta: Array) -> Arrays:
        """`eta` is in the order of the frame's `_FollowUp`."""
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
