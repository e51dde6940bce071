"""A model in ONNX, with the outputs that `cosilo predict` gives."""

from typing import Any

import numpy as np

from ...core.arrays import Arrays
from ...core.errors import CosiloError
from ...learning.methods.neural.neural import Neural
from ...learning.methods.regression.ordinal import Ordinal
from ...learning.methods.regression.regression import Regression
from ...learning.methods.trees.trees import Trees
from ...learning.model import Model
from ...learning.training.supervised import Supervised
from .graph import ML, STRING, Graph
from .inputs import Inputs
from .networks import network
from .regressions import Predictions, regression
from .trees import trees


def _linked(op: Graph, method: Supervised[Any], model: Arrays, outputs: str) -> Predictions:
    if method.task == "multiclass":
        return {"chances": op("Softmax", outputs, axis=1)}
    value = op("Gather", outputs, 0, axis=1)
    if method.task == "binary":
        return {"prediction": op("Sigmoid", value)}
    return {
        "prediction": op("Add", op("Mul", value, model["target_scale"]), model["target_center"])
    }


def _classes(model: Model) -> list[str]:
    if isinstance(method := model.method, Ordinal):
        return list(method.classes)
    assert isinstance(method, Supervised)
    return method.class_names(model.arrays)


def onnx_of(model: Model, about: dict[str, str]) -> Any:
    method, arrays, op = model.method, model.arrays, Graph()
    is_plain = all(column.kind != "text" for column in method.features())
    if not (isinstance(method, Regression | Trees | Neural) and is_plain):
        raise CosiloError(
            "ONNX is for regressions, trees and networks of numbers and levels. Serve this model "
            "with MLflow. The weights of an image or text model export as .safetensors."
        )
    if not method.features():
        raise CosiloError("The model has no feature, so it is one number. Use `cosilo predict`.")
    inputs = Inputs(op, model)
    if isinstance(method, Regression):
        found = regression(op, inputs, method, arrays)
    elif isinstance(method, Trees):
        found = _linked(op, method, arrays, trees(op, inputs, method, arrays))
    else:
        found = _linked(op, method, arrays, network(op, inputs, method, arrays))
    if chances := found.pop("chances", None):
        names = _classes(model)
        best = inputs.masked(op("ArgMax", chances, axis=1, keepdims=0), -1)
        labels = {"keys_int64s": np.arange(len(names)).tolist(), "values_strings": names}
        op.output(
            "prediction", op("LabelEncoder", best, domain=ML, default_string="", **labels), STRING
        )
        found = {f"probability_{n}": op("Gather", chances, i, axis=1) for i, n in enumerate(names)}
    for name, value in found.items():
        op.output(name, inputs.masked(value))
    return op.model(model.analysis.model.kind, about)
