"""The logistic model of a treatment, from which weights follow."""

from dataclasses import replace

from ....core.errors import CosiloError
from ...cells.columns import Column
from ...method import Array, Arrays, Sums
from ...weighting.weighting import Fitting, TreatmentModel
from .logistic import Logistic
from .solving import Solving

_NO_OVERLAP = (
    "There is no overlap: such patients all had the same treatment. Leave them out with [where], "
    "merge their level, or leave the feature out."
)


class PropensityModel(Logistic, TreatmentModel):
    """A part of the method that it weighs, which reads the treatment for it."""

    def features(self) -> list[Column]:
        return [replace(column, auxiliary=True) for column in super().features()]

    def outcomes(self) -> list[Column]:
        return []

    def separation_remedy(self) -> str:
        return _NO_OVERLAP

    def fitting(self) -> Fitting:
        solving = Solving(self, point_only=True)
        for step in solving.sums:
            step.set_aside("weights", "for the propensity")

        def run() -> Sums[tuple[Arrays, Array]]:
            try:
                solved = yield from solving.run()
            except CosiloError as error:
                why = str(error).replace("the outcome", "the treatment")
                why = why.replace(", or set ridge in [model]", "")
                raise CosiloError(f"The propensity model: {why}") from None
            assert solved.inverse is not None
            return solved.model, solved.inverse

        return Fitting(solving.sums, run)
