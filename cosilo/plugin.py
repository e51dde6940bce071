"""What a package imports to define a method of its own. docs/architecture.md shows one."""

from .core.arrays import Arrays, nested, under
from .core.errors import CosiloError
from .learning.cells.columns import Column
from .learning.features.moments import Moments
from .learning.method import Abreast, Fit, Method, Options, Outcome, Predictor, Rows, Sum, Sums
from .learning.method.rules import Group, Pooled
from .learning.methods.regression.submodel import Submodel, logistic

__all__ = ["Abreast", "Arrays", "Column", "CosiloError", "Fit", "Group", "Method", "Moments"]
__all__ += ["Options", "Outcome", "Pooled", "Predictor", "Rows", "Submodel", "Sum", "Sums"]
__all__ += ["logistic", "nested", "under"]
