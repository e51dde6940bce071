"""The outputs of a network on plain features, in ONNX."""

from typing import Any

from ...core.arrays import Arrays
from ...learning.methods.neural.mlp import Mlp
from ...learning.methods.neural.neural import REACH, Neural
from .graph import Graph
from .inputs import Inputs


def _perceptron(op: Graph, method: Mlp, model: Arrays, value: str) -> str:
    for depth, layer in enumerate(method.network(model).layers(model["weights"])):
        value = op(
            "Add", op("MatMul", op("Relu", value) if depth else value, layer[:-1]), layer[-1]
        )
    return value


def network(op: Graph, inputs: Inputs, method: Neural[Any], model: Arrays) -> str:
    terms = inputs.terms(method.design)
    value = op("Div", terms, op("Sqrt", op("Add", op("Pow", op("Div", terms, REACH), 2.0), 1.0)))
    assert isinstance(method, Mlp)
    return _perceptron(op, method, model, value)
