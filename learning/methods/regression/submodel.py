"""A regression within another method."""

from collections.abc import Iterable

import polars as pl

from ....core.errors import CosiloError
from ....core.settings import validate
from ...cells.columns import Feature
from ...method import AnalysisSettings, Array, Arrays, Fit, Method, Sums
from ...method.interface import method_for
from .regression import Regression


class Submodel:
    """A regression fitted exactly to its parent's rows. Its columns and rules join the parent's.

    Build it in the parent's `sums`. `options` are the keys of its `[model]`.
    """

    def __init__(self, parent: Method, features: Iterable[str], **options: object) -> None:
        declared = parent.analysis.features
        own = {name: declared.get(name, Feature()) for name in features}
        settings = validate(AnalysisSettings, {"features": own, "model": options}, "A submodel")
        method = method_for(settings, parent.agreed)
        if not isinstance(method, Regression):
            raise CosiloError("A submodel is linear, logistic, poisson or cox. Change its kind.")
        parent.parts.append(method)
        self._parent, self._method, self.sums = parent, method, method.fit_sums()

    def run(self) -> Sums[Fit]:
        self._method.counts = self._parent.counts
        return self._method.fit()

    def predict(self, model: Arrays, frame: pl.DataFrame) -> Array:
        return self._method.predict(model, frame)["prediction"].to_numpy()


def logistic(parent: Method, target: str, features: Iterable[str] | None = None) -> Submodel:
    """A logistic submodel, by default of the study's features. An undeclared one is a number."""
    names = [column.name for column in parent.features()] if features is None else features
    return Submodel(parent, names, kind="logistic", target=target)
