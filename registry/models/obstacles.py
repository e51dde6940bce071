"""Why the champion was not scored beside a new model, where the two models themselves tell."""

from dataclasses import dataclass

from ...core.errors import CosiloError
from ...learning.model import Model

_CODE = {"package", "settings"}


@dataclass(frozen=True)
class Obstacle:
    cause: str = ""  # a sentence about the champion, or nothing if the cause lies in the rows
    is_obsolete: bool = False  # whether the new model's package or base has made it unusable


def obstacle(champion: Model, model: Model) -> Obstacle:
    """Builds the champion's network, but runs no package that the new model does not."""
    from ...learning.methods.neural.recipe_learner import RecipeLearner

    old, new = champion.analysis.model, model.analysis.model
    if old.code() not in (None, new.code()):
        return Obstacle(f"It needs the package {old.code()!r}, which this study does not name.")
    try:
        if isinstance(method := champion.method, RecipeLearner):
            method.network(champion.arrays)
    except Exception as error:  # a package's own code runs here, on an older version's settings
        # The new model has just been built from the same package or base, so cosilo's refusal of
        # the old one is no passing fault. Any other error, such as a full GPU, may be.
        same_task = old.model_dump(exclude=_CODE) == new.model_dump(exclude=_CODE)
        same_task &= champion.analysis.derive == model.analysis.derive
        first_sentence = str(error).partition("\n")[0].partition(". ")[0].removesuffix(".")
        cause = f"It no longer loads here ({first_sentence[:200] or type(error).__name__})."
        return Obstacle(cause, same_task and isinstance(error, CosiloError))
    if isinstance(method, RecipeLearner) and method.recipe.kept:
        return Obstacle("Some of its weights were kept at the silos.")
    if old.code() is not None and old != new:
        return Obstacle("Its [model] differs, and silos run a package only as this study sets it.")
    return Obstacle()
