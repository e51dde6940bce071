"""The study's schema, and the interface that every method has."""

from ...core.arrays import Array, Arrays
from .abreast import Abreast
from .agreement import Agreement
from .interface import Method, Own, Predictor, seen_at_silo
from .outcome import Fit, Outcome
from .rows import Rows
from .study import AnalysisSettings, Options
from .sums import Loop, Sum, Sums, Total

__all__ = ["Abreast", "Agreement", "AnalysisSettings", "Array", "Arrays", "Fit", "Loop", "Method"]
__all__ += ["Options", "Outcome", "Own", "Predictor", "Rows", "Sum", "Sums", "Total"]
__all__ += ["seen_at_silo"]
