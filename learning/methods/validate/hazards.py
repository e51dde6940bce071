"""The scores of stated hazard ratios, and of the risks by a time that go with them.

Patients are compared within their silo, as in a fit, and each silo weighs its own for censoring:
Graf et al., "Assessment and comparison of prognostic classification schemes for survival data"
(Statistics in Medicine, 1999). So no time leaves a silo.
"""

from typing import Any

import numpy as np
import polars as pl

from ...cells.columns import Feature, evaluated, exactly
from ...evaluation.calibration import SLOPE
from ...features.ties import tied
from ...leverage.published import Role
from ...method import Array, Arrays, Outcome, Predictor, Rows, Sum, Sums
from ...method.interface import method_for
from ...method.rules import Censored, Group, Informative, Rule
from .scoring import NAME, OfRows, Scoring, Weights, check_spread, moments, on_grid

_SCORE = "__score__"
_STEP, _FARTHEST = 2.0**-20, 1e9  # of the grid
_ROUNDS = 25
_MOST_UNFOLLOWED = 0.01  # a share of the rows, and the most by which the observed risk is too low
_UNFOLLOWED = (
    "The risks by {:g} are not scored, since a silo follows no patient that long, and its later "
    "events are unknown. Choose an earlier risk_at, or leave that silo out of the study's silos."
)
_FOLLOW_UP = "time", "event", "positive", "negative", "competing", "entry", "ties", "strata"


def censoring_weights(time: Array, ended: Array, at: float) -> Array:
    """One over the chance of being followed that long, or 0 for a row censored before `at`."""
    times, places = np.unique(time, return_inverse=True)
    rows, censored = (np.bincount(places, each, len(times)) for each in (None, ~ended))
    later = len(time) - rows.cumsum()  # an event comes before any censoring at its time
    followed = np.cumprod(np.append(1, 1 - censored / np.maximum(later + censored, 1)))
    chances = followed[np.minimum(places, times.searchsorted(at))]
    return np.asarray((ended | (time >= at)) / chances)


class HazardScores(Scoring):
    """Scores log hazard ratios, and the `risks` by the time `at` if there is one."""

    def __init__(self, cox: Predictor, scores: OfRows, risks: OfRows, at: float | None) -> None:
        self._scores, self._risks, self._at = scores, risks, at
        options: Any = cox.options
        self._time, self._event = options.time, options.event
        features = {name: cox.analysis.features[name] for name in options.strata}
        alone = {"features": features | {_SCORE: Feature()}}
        model = type(options).model_validate(
            {key: getattr(options, key) for key in ("kind", *_FOLLOW_UP)}
        )
        self._cox: Any = method_for(cox.analysis.model_copy(update=alone | {"model": model}))
        reveals = "the concordant pairs, and the risks and outcomes weighted for censoring"
        self._summed = Sum(self._pairs, reveals, name=NAME)
        reveals = "the derivatives of the partial likelihood by the calibration slope"
        self._slope = Sum(self._derivatives, reveals, name=NAME, times=_ROUNDS)
        self.sums = [self._summed, self._slope]

    def _events(self) -> pl.Expr:
        return (exactly(self._event) == 1) & (exactly(self._time) <= self._at)

    def _event_free(self) -> pl.Expr:
        """Those who are known to be free of every event by then, even if censored that very day."""
        time = exactly(self._time)
        return (time > self._at) | ((time == self._at) & (exactly(self._event) == 0))

    def rules(self) -> list[Rule]:
        rules: list[Rule] = [
            rule for rule in self._cox.rules() if isinstance(rule, Censored | Informative)
        ]
        if self._at is None:
            return rules
        events = Group(f"The event by {self._at:g}", self._events())
        return [*rules, events, Group(f"Follow-up to {self._at:g}", self._event_free())]

    def _scored(self, frame: pl.DataFrame) -> pl.DataFrame:
        scores = on_grid(np.clip(self._scores(frame), -_FARTHEST, _FARTHEST), _STEP)
        return frame.with_columns(pl.Series(_SCORE, scores))

    def census(self, frame: pl.DataFrame) -> Array:
        return moments(self._scored(frame)[_SCORE].to_numpy())

    def found(self, census: Array) -> Arrays:
        check_spread(census)
        return {}

    def weights(self, found: Arrays, frame: pl.DataFrame) -> Weights:
        """The columns to test. A pair that changes places between runs is plain in the ranks."""
        scores = self._scored(frame)[_SCORE]
        yield self._event, Role.EVENT, frame[self._event].to_numpy() == 1
        yield "(log hazard ratio)", Role.NUMBER, scores.to_numpy()
        yield "(rank)", Role.NUMBER, scores.rank().to_numpy() - (frame.height + 1) / 2
        yield "(within)", Role.WITHIN, scores.to_numpy() - scores.sum() / max(frame.height, 1)
        if self._at is not None:
            events = evaluated(self._events(), frame)
            yield f"{self._event} by {self._at:g}", Role.EVENT, events
            yield f"followed to {self._at:g}", Role.EVENT, evaluated(self._event_free(), frame)
            yield "(risk)", Role.NUMBER, on_grid(self._risks(frame), _STEP)

    def _pairs(self, shown: Arrays, rows: Rows) -> Arrays:
        frame = rows.remember(self, lambda: self._scored(rows.train))
        given = {"pairs": self._cox.score({"weights": np.ones(1)}, frame)["pairs"]}
        if self._at is None:
            return given
        risks, events = on_grid(self._risks(frame), _STEP), evaluated(self._events(), frame)
        ended = frame[self._event].to_numpy() > 0
        weights = censoring_weights(tied(frame[self._time].to_numpy()), ended, self._at)
        squares = weights @ (events - risks) ** 2
        sums = len(risks), risks.sum(), weights @ events, weights.sum(), squares
        return given | {"risks": np.array(sums, np.float64)}

    def _derivatives(self, shown: Arrays, rows: Rows) -> Arrays:
        frame = rows.remember(self, lambda: self._scored(rows.train))
        likelihood = rows.remember(self._cox, lambda: self._cox.likelihood({}, frame))
        return {"derivatives": np.hstack([*map(np.ravel, likelihood.derivatives(shown["slope"]))])}

    def _calibration(self) -> Sums[dict[str, float]]:
        """Newton's method with step halving. There is no slope if it does not settle."""
        slope, step, least = 0.0, 0.0, np.inf
        for _ in range(_ROUNDS):
            total = yield from self._slope({"slope": np.array([slope + step])})
            loss, gradient, curvature = total["derivatives"]
            if loss > least + 1e-11 * abs(least):
                step /= 2
                continue
            if curvature <= 0:
                break
            slope, step, least = slope + step, -gradient / curvature, loss
            if abs(step) < 1e-5 * max(abs(slope), 1 / np.sqrt(curvature)):
                return {SLOPE: slope + step}
        return {}

    def run(self, found: Arrays) -> Sums[Outcome]:
        total = yield from self._summed()
        metrics = {"c_index": total["pairs"][0] / total["pairs"][1]}
        metrics |= yield from self._calibration()
        if self._at is None:
            return Outcome(metrics=metrics)
        rows, expected, observed, weight, squares = total["risks"]
        # The weights fall short by those still free of the event where a silo's follow-up ends.
        if weight < (1 - _MOST_UNFOLLOWED) * rows:
            return Outcome(metrics=metrics, notes=[_UNFOLLOWED.format(self._at)])
        metrics |= {"observed_risk": observed / rows, "expected_risk": expected / rows}
        metrics |= {"observed_over_expected": observed / max(expected, 1e-300)}
        return Outcome(metrics=metrics | {"brier": squares / weight})
