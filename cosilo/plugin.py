"""What a package imports to define a method (docs/architecture.md) or a recipe (recipes.md)."""

from .core.arrays import Arrays, nested, under
from .core.errors import CosiloError
from .learning.cells.columns import Column
from .learning.evaluation.exact import Evaluation
from .learning.features.moments import Moments
from .learning.method import (
    Abreast,
    Fit,
    Loop,
    Method,
    Options,
    Outcome,
    Predictor,
    Rows,
    Sum,
    Sums,
    Total,
)
from .learning.method.rules import Group, Pooled
from .learning.methods.neural.recipe import ArrayRecipe, LocalRound, Recipe
from .learning.methods.regression.submodel import Submodel, logistic

__all__ = ["Abreast", "Arrays", "Column", "CosiloError", "Evaluation", "Fit", "Group", "Loop"]
__all__ += ["Method", "Moments", "Options", "Outcome", "Pooled", "Predictor", "Rows", "Submodel"]
__all__ += ["Sum", "Sums", "Total", "logistic", "nested", "under"]
__all__ += ["ArrayRecipe", "LocalRound", "Recipe"]
