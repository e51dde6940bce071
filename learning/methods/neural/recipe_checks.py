"""Refusing a recipe whose attributes are out of range, or would silently have no effect."""

import difflib
import inspect
import re
import sys
from contextlib import suppress
from dataclasses import fields
from typing import Literal

from pydantic import Field

from ....core.errors import CosiloError
from ....core.settings import Settings, validate
from ...method.study import Training
from ...training.learner import Defaults
from .recipe import ArrayRecipe, BaseRecipe, Recipe

# What other frameworks call a recipe's methods and attributes.
_SYNONYMS = {
    "collate_fn": "collate",
    "configure_optimizers": "optimiser",
    "criterion": "loss",
    "epochs": "local_epochs",
    "fit": "train",
    "lr": "learning_rate",
    "loss_fn": "loss",
    "num_rounds": "rounds",
    "transform": "prepare",
}


class _TorchAttributes(Settings):
    warmup: int = Field(ge=0)
    longest_gradient: float | None = Field(gt=0)
    precision: Literal["auto", "float32", "bfloat16", "float16"]
    workers: int | None = Field(ge=0)
    private_steps: int = Field(ge=1)
    private_learning_rate: float = Field(gt=0)


def check_recipe(recipe: BaseRecipe) -> None:
    """Before training only, so that a stored model predicts whatever its recipe has become."""
    source = f"The recipe {type(recipe).__name__}"
    validate(Training, {key.name: getattr(recipe, key.name) for key in fields(Defaults)}, source)
    if isinstance(recipe, Recipe):
        given = {name: getattr(recipe, name) for name in _TorchAttributes.model_fields}
        validate(_TorchAttributes, given, source)
    base = Recipe if isinstance(recipe, Recipe) else ArrayRecipe
    read = [name for name in dir(base) if not name.startswith("_")]
    for name in (n for n in dir(type(recipe)) if n not in read and not n.startswith("_")):
        close = difflib.get_close_matches(_SYNONYMS.get(name, name), read, n=1, cutoff=0.8)
        if (close or hasattr(Recipe, name)) and not _reads_itself(recipe, name):
            remedy = f"Name it `{close[0]}`, or remove it" if close else "It needs a PyTorch recipe"
            raise CosiloError(f"cosilo never reads the recipe's `{name}`. {remedy}.")


def _reads_itself(recipe: BaseRecipe, name: str) -> bool:
    """Whether the recipe's own modules use that attribute. Without their source, they may."""
    modules = {kind.__module__ for kind in type(recipe).__mro__} - set(sys.stdlib_module_names)
    with suppress(KeyError, OSError, TypeError):
        sources = [inspect.getsource(sys.modules[own]) for own in modules - {Recipe.__module__}]
        return any(re.search(rf"""[."']{name}\b""", source) for source in sources)
    return True
