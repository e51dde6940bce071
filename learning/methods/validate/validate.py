"""Kind `validate`: a stated or a registered model, scored on all rows."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import polars as pl

from ....core.arrays import Arrays
from ....core.errors import CosiloError
from ....core.settings import listed, suggestion, validate
from ...cells.columns import Column, one_class
from ...features.design import Design
from ...leverage.published import Role
from ...method import Agreement, AnalysisSettings, Array, Method, Outcome, Predictor, Sum, Sums
from ...method.interface import method_for
from ...method.rules import LeftOutIfRare, OwnSummands, Rule
from ...method.study import Training
from ...training.supervised import Supervised
from .hazards import HazardScores
from .means import MeanScores
from .options import Registered, ValidateOptions, digest_of
from .risks import RiskScores
from .scoring import NAME, Scoring, Weights

_DIGITS = 5
_LARGEST = 1e15  # of a coefficient


def _stated(method: Any, coefficients: dict[str, float]) -> Arrays:
    """The arrays of a regression whose terms are not scaled."""
    for name, feature in method.analysis.features.items():
        if feature.missing == "impute" or isinstance(feature.knots, int):
            raise CosiloError(
                f"features.{name}: a stated model takes nothing from the rows. List any knots, "
                "and fill missing values in [derive]."
            )
    for name, value in coefficients.items():
        if name not in method.names:
            hint = suggestion(name, method.names)
            raise CosiloError(f"coefficients: the model has no term {name!r}; {hint}")
        if abs(value) > _LARGEST:
            raise CosiloError(f"coefficients: that of {name!r} is over {_LARGEST:g}. Correct it.")
    if lacking := [name for name in method.names if name not in coefficients]:
        raise CosiloError(f"coefficients: state one for {listed(lacking)}, even if it is 0.")
    return {"weights": np.array([coefficients[name] for name in method.names], np.float64)}


class Validate(Method[ValidateOptions]):
    is_linear = True

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        options, registered = self.options, self.options.registered
        if isinstance(registered, str):
            raise CosiloError("registered: read the study with cosilo, which finds the model.")
        self.registered: Registered | None = registered
        own: dict[str, Any]
        if registered:
            own = {"model": registered.model, "privacy": registered.privacy}
        else:
            own = {"model": validate(AnalysisSettings, {"model": options.of_family()}, "It").model}
        own |= {"training": Training(), "validation": None}
        scored = None if own["model"].code() else method_for(analysis.model_copy(update=own))
        if not isinstance(scored, Predictor) or any(c.kind == "text" for c in scored.columns()):
            raise self._unfit()
        self._scored, self._model = scored, None
        if not registered:
            self._model = _stated(scored, options.coefficients)
        self._scoring = self._scoring_of(scored)

    def _unfit(self) -> CosiloError:
        return CosiloError(
            "validate scores a regression, trees or an mlp, of a binary or numeric outcome or of "
            "survival. Name such a model."
        )

    def _scoring_of(self, scored: Predictor) -> Scoring:
        predicted, names = partial(self._predicted, "prediction"), scored.metric_names
        if "c_index" in names:
            return HazardScores(scored, predicted, self._risks_by, self._risk_time())
        if self.options.risk_at:
            raise CosiloError("risk_at is for a Cox model. Remove it.")
        if "auroc" in names and "accuracy" in names:
            return RiskScores(self, predicted, self._labels)
        if "rmse" in names:
            return MeanScores(predicted, scored.outcomes()[0].name, "deviance" in names)
        raise self._unfit()

    def _risk_time(self) -> float | None:
        at, cox = self.options.risk_at, self._scored.options.stated()
        if (
            at
            and self.registered
            and (at not in cox.get("risk_at", ()) or {"entry", "strata"} & {*cox})
        ):
            raise CosiloError(
                "risk_at must be one of the registered model's own, and that must have no entry "
                "or strata. Change it, or remove it."
            )
        return at

    def take(self, model: Arrays) -> None:
        """Takes the registered model's arrays, which come with the run, if their digest fits."""
        if self.registered is None or digest_of(model) != self.registered.digest:
            raise CosiloError("The model to validate is not the one that the study names.")
        self._model = model

    def _arrays(self) -> Arrays:
        if self._model is None:
            raise CosiloError("The run came without the model to validate. Run the study again.")
        return self._model

    def _predicted(self, name: str, frame: pl.DataFrame) -> Array:
        if frame.is_empty():
            return np.zeros(0)
        predicted = self._scored.predict(self._arrays(), frame)[name]
        return np.asarray(np.nan_to_num(predicted.to_numpy()))

    def _risks_by(self, frame: pl.DataFrame) -> Array:
        if (baseline := self.options.baseline_risk) is None:
            return self._predicted(f"risk_{self.options.risk_at:.15g}", frame)
        ratios = np.exp(np.minimum(self._predicted("prediction", frame), 700))
        return np.asarray(-np.expm1(np.log1p(-baseline) * ratios))

    def _labels(self, frame: pl.DataFrame) -> Array:
        if isinstance(self._scored, Supervised):
            return self._scored.labels({}, frame)
        return frame[self.outcomes()[0].name].to_numpy()

    def _terms(self, frame: pl.DataFrame) -> Weights:
        """A regression's terms. Coefficients of unlike sizes could part their outcome sums."""
        if not self._scored.is_linear:
            return
        design: Design = cast(Any, self._scored).design
        levels = {name for c in design.columns if c.levels for name in design.names_of(c)}
        nothing = np.zeros((len(design.names), 0))
        values = design.terms(self._arrays(), frame) if frame.height else nothing
        for name, own in zip(design.names, values, strict=True):
            yield name, Role.LEVEL if name in levels else Role.NUMBER, own

    def features(self) -> list[Column]:
        return self._scored.features()

    def outcomes(self) -> list[Column]:
        return self._scored.outcomes()

    def rules(self) -> list[Rule]:
        scoring = self._scoring
        rare = [rule for rule in self._scored.rules() if isinstance(rule, LeftOutIfRare)]
        return [
            OwnSummands(scoring.census, scoring.found, scoring.weights, self._terms),
            *rare,
            *scoring.rules(),
        ]

    def sums(self) -> list[Sum]:
        reveals = (
            "how the model's predictions are spread (risks finely), which other members see too"
        )
        self._census = Sum(
            lambda _, rows: {"census": self._scoring.census(rows.train)}, reveals, name=NAME
        )
        return [self._census, *self._scoring.sums]

    def run(self) -> Sums[Outcome]:
        outcome, counts = self.outcomes()[0], self.counts
        if isinstance(self._scoring, RiskScores):
            sizes = (size for (name, _), size in counts.cells.items() if name == outcome.name)
            if sum(map(bool, sizes)) < 2:
                raise one_class(outcome.name)
        census = (yield from self._census())["census"]
        scores = yield from self._scoring.run(self._scoring.found(census))
        digits = self.agreed.digits(_DIGITS)
        metrics = {name: float(f"{value:.{digits}g}") for name, value in scores.metrics.items()}
        whose = self.registered.uri if self.registered else "the stated model"
        notes = [f"These are the scores of {whose} on all rows. Nothing was fitted.", *scores.notes]
        return Outcome(counts.rows, counts.dropped) | replace(scores, metrics=metrics, notes=notes)
