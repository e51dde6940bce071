"""Linear regression."""

from ...cells.columns import Column
from ...evaluation.scores import METRICS
from ...method import Array
from .families import Gaussian
from .glm import Glm
from .objective import NullModel
from .options import GlmOptions


class Linear(Glm[GlmOptions]):
    family = Gaussian()
    default_metric = "rmse"
    metric_names = METRICS["regression"]
    has_dispersion = True

    def outcomes(self) -> list[Column]:
        return [Column(self.target, "number", outcome=True)]

    def null_model(self, totals: Array) -> NullModel:
        return NullModel(0.0, 1.0)  # the target is standardised
