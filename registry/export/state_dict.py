"""A network's weights under PyTorch's names, and how its inputs are made."""

import json
from typing import Any, cast

import numpy as np

from ...core.arrays import Arrays
from ...core.errors import CosiloError
from ...learning.methods.neural.array_runner import ArrayRunner
from ...learning.methods.neural.mlp import Mlp
from ...learning.methods.neural.pretrained import FineTuning, Pretrained
from ...learning.methods.neural.recipe_learner import RecipeLearner
from ...learning.model import Model

_SCALING = ("fill", "center", "scale", "target_center", "target_scale", "shift", "side")


def _sequential(method: Mlp, model: Arrays) -> Arrays:
    """The weights, named as in `nn.Sequential(Linear, ReLU, Linear, ...)`."""
    named: Arrays = {}
    for depth, layer in enumerate(method.network(model).layers(model["weights"])):
        named |= {f"{2 * depth}.weight": layer[:-1].T, f"{2 * depth}.bias": layer[-1]}
    return named


def _of_recipe(method: RecipeLearner[Any], model: Arrays) -> Arrays:
    """A recipe's weights by name. Of a pretrained base, only those that were trained."""
    method.before_predicting(model)
    if isinstance(runner := method.network(model), ArrayRunner):
        return runner.weights
    own = cast(Any, runner).network
    base = own.frozen if isinstance(method, Pretrained) else ()
    return {n: runner.array(t) for n, t in own.module.state_dict().items() if n not in base}


def state_dict_of(model: Model) -> tuple[Arrays, dict[str, str]]:
    """The tensors, and as JSON texts what belongs beside them."""
    method, arrays = model.method, model.arrays
    if not isinstance(method, Mlp | RecipeLearner):
        raise CosiloError(
            f"Kind {method.options.kind!r} has no state_dict. Regressions and trees export as "
            ".onnx, and any model can be served with MLflow."
        )
    named = _sequential(method, arrays) if isinstance(method, Mlp) else _of_recipe(method, arrays)
    about = {name: arrays[name].tolist() for name in _SCALING if name in arrays}
    about["terms"] = method.design.names
    if isinstance(recipe := getattr(method, "recipe", None), FineTuning):
        about |= {"base": recipe.base} | ({"rank": recipe.rank} if recipe.tune == "lora" else {})
    if method.task == "multiclass":
        about["classes"] = method.class_names(arrays)
    tensors = {name: np.array(array, order="C") for name, array in named.items()}
    return tensors, {name: json.dumps(value) for name, value in about.items()}
