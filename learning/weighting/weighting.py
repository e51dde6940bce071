"""Each row's weight.

With a propensity p, it is h(p) over the chance of the row's own treatment: Li, Morgan and
Zaslavsky, "Balancing Covariates via Propensity Score Weighting" (JASA, 2018).
"""

from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from ...core.arrays import under
from ...core.errors import CosiloError
from ...core.results import MISSING_LEVEL
from ...core.settings import suggestion
from ..cells.columns import EVERY_ROW, UNIT, Column, Limits, check_roles, exactly
from ..disclosure.patients import has_repeats
from ..evaluation.scores import sigmoid
from ..features.design import Design
from ..method import AnalysisSettings, Array, Arrays, Method, Sum, Sums
from ..method.kinds import propensity_class
from .options import Propensity, WeightOptions

WEIGHTING = "weighting"  # a model's arrays for it are nested under this name
_SURE = 30.0  # log odds beyond these are taken as these
_LIMITS = Limits(
    0,
    1e15,
    "a weight that is negative, or above 1e15. Correct it, or rescale them.",
    "a missing weight. Give each row one, or leave those out with { min = 0 } in [where].",
)
# For each estimand, h(p) and the derivative of its log by the log odds.
_TILTS: dict[str, Callable[[Array, Array], tuple[Array, Array]]] = {
    "ate": lambda p, q: (np.ones(len(p)), np.zeros(len(p))),
    "att": lambda p, q: (p, q),
    "overlap": lambda p, q: (p * q, q - p),
}


class Fitting(NamedTuple):
    sums: list[Sum]
    run: Callable[[], Sums[tuple[Arrays, Array]]]  # gives the model, and its Hessian's inverse


class TreatmentModel(Method):
    """The logistic model of a propensity, as the regressions provide it."""

    design: Design

    @abstractmethod
    def fitting(self) -> Fitting:
        """A fit of this model. Each call makes new sums, so that several can run abreast."""


def by_patient(values: Array, frame: pl.DataFrame) -> Array:
    """For each row, the sum over its patient's rows. Values are a column, or several."""
    if not has_repeats(frame):
        return values
    patients, places = np.unique(frame[UNIT].to_numpy(), return_inverse=True)
    sums = np.zeros((len(patients), *values.shape[1:]))
    np.add.at(sums, places, values)
    return np.asarray(sums[places])


@dataclass(frozen=True)
class Weighting:
    """Works out each row's weight, from what `Weighing` found and shows under `WEIGHTING`."""

    column: Column | None
    propensity: Propensity | None
    model: TreatmentModel | None
    treatment: str | None
    arms: tuple[str, ...]  # its levels

    def arm_rows(self) -> dict[str, pl.Expr]:
        if self.treatment is None:
            return {"overall": EVERY_ROW}
        name, codes = self.treatment, exactly(self.treatment).fill_null(len(self.arms) - 1)
        return {f"{name}={arm}": codes == code for code, arm in enumerate(self.arms)}

    def _chances(self, shown: Arrays, frame: pl.DataFrame) -> tuple[Array, Array, Array, Array]:
        """The terms, the treatment, and the chance of having it and of not."""
        assert self.model is not None and self.treatment is not None
        model = under(WEIGHTING, shown)
        x = self.model.design.matrix(model, frame, ones=True)
        eta = np.clip(x @ model["weights"], -_SURE, _SURE)
        return x, frame[self.treatment].to_numpy(), sigmoid(eta), sigmoid(-eta)

    def with_target(self, shown: Arrays, frame: pl.DataFrame) -> tuple[Array, Array]:
        """The weights, and each row's part in the population that every arm stands for."""
        unit = shown.get(f"{WEIGHTING}.unit", 1.0)
        if self.propensity is None:
            assert self.column is not None
            return frame[self.column.name].to_numpy() / unit, np.zeros(frame.height)
        _, treated, p, q = self._chances(shown, frame)
        kept = np.minimum(p, q) >= self.propensity.trim
        target = _TILTS[self.propensity.estimand](p, q)[0] * kept / unit
        return target / np.where(treated, p, q), target

    def weights(self, shown: Arrays, frame: pl.DataFrame) -> Array:
        return self.with_target(shown, frame)[0]

    def scores(self, shown: Arrays, frame: pl.DataFrame) -> Array:
        """Each row's part in the score of the propensity model."""
        x, treated, p, _ = self._chances(shown, frame)
        x *= (treated - p)[:, None]
        return x

    def levers(self, shown: Arrays, frame: pl.DataFrame) -> Array:
        """For `Weighed.correction`, two blocks of columns: the gradient of the log of each row's
        weight by the propensity's coefficients, and its patient's score for those."""
        if self.propensity is None:
            return np.zeros((frame.height, 0))
        x, treated, p, q = self._chances(shown, frame)
        slope = _TILTS[self.propensity.estimand](p, q)[1] - (treated - p)
        return np.hstack([x * slope[:, None], by_patient(x * (treated - p)[:, None], frame)])


def _check(propensity: Propensity, roles: Collection[str | None]) -> None:
    for name in propensity.features:
        if name in roles or propensity.features.count(name) > 1:
            raise CosiloError(
                f"propensity: {name!r} is the treatment or the outcome, or is listed twice. List "
                "each confounder once."
            )
    for name in (name for name in propensity.adjust if name not in propensity.features):
        hint = suggestion(name, propensity.features)
        raise CosiloError(f"propensity: adjust has {name!r}, which its features lack; {hint}")


def weighting_for(method: Method, treatment: str | None) -> Weighting | None:
    """The weighting that `[model]` asks for, if any. A propensity model joins `method.parts`."""
    options, analysis = method.options, method.analysis
    assert isinstance(options, WeightOptions)
    feature = analysis.features.get(treatment or "")
    arms = feature.levels if feature and feature.levels else ("0", "1")
    arms += (MISSING_LEVEL,) * bool(feature and feature.missing == "level")
    roles = [treatment, *(getattr(options, key, None) for key in ("target", "time", "event"))]
    if options.weights and options.propensity:
        raise CosiloError("weights and propensity both say how to weigh the rows. Remove one.")
    if name := options.weights:
        check_roles([name, *{*filter(None, roles), *(c.name for c in method.outcomes())}])
        column = Column(name, "number", auxiliary=True, fit_within=_LIMITS)
        return Weighting(column, None, None, treatment, arms)
    if (propensity := options.propensity) is None:
        return None
    if treatment is None or len(arms) != 2:
        raise CosiloError(
            "propensity is the chance of one of two treatments. Set treatment in [model] to a "
            "feature that has two levels, and is known for each row."
        )
    _check(propensity, roles)
    model = {"kind": "logistic", "target": treatment, "interactions": propensity.interactions}
    features = {name: analysis.features[name] for name in propensity.features}
    own = AnalysisSettings.model_validate({"features": features, "model": model})
    try:
        method.parts.append(part := propensity_class()(own, method.agreed))
    except CosiloError as error:
        raise CosiloError(f"propensity: {error}".replace("[features]", "its features")) from None
    return Weighting(None, propensity, part, treatment, arms)


class Weighable:
    """A method whose rows may be weighted. It goes before `Method` among the bases."""

    weighting: Weighting | None = None

    def columns(self) -> list[Column]:
        own: list[Column] = super().columns()  # type: ignore[misc]
        return own + ([self.weighting.column] if self.weighting and self.weighting.column else [])

    def weighted(self, shown: Arrays, frame: pl.DataFrame) -> tuple[pl.DataFrame, Array | None]:
        """The rows that have any weight, and their weights."""
        if self.weighting is None:
            return frame, None
        weights = self.weighting.weights(shown, frame)
        return (
            (frame, weights) if weights.all() else (frame.filter(weights > 0), weights[weights > 0])
        )


def weighting_of(method: Method) -> Weighting | None:
    return method.weighting if isinstance(method, Weighable) else None
