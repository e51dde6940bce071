"""The outputs of a network on plain features, in ONNX."""

import warnings
from typing import Any

from onnx import compose, helper

from ...core.arrays import Arrays
from ...core.errors import CosiloError
from ...learning.methods.neural.mlp import Mlp
from ...learning.methods.neural.neural import REACH, Neural
from ...learning.methods.neural.recipe_learner import RecipeLearner
from .graph import DOUBLE, OPSET, Graph
from .inputs import Inputs


def _perceptron(op: Graph, method: Mlp, model: Arrays, value: str) -> str:
    for depth, layer in enumerate(method.network(model).layers(model["weights"])):
        value = op(
            "Add", op("MatMul", op("Relu", value) if depth else value, layer[:-1]), layer[-1]
        )
    return value


def _traced(op: Graph, method: RecipeLearner[Any], model: Arrays, value: str) -> str:
    """PyTorch's own graph of the module, within this one."""
    method.before_predicting(model)
    own = getattr(method.network(model), "network", None)
    if own is None or not own.is_plain or method.recipe.task == "custom":
        raise CosiloError(
            "Only a PyTorch network that takes the features as they are has a graph of its own. "
            "Export this recipe's weights as .safetensors."
        )
    import torch

    example = torch.zeros(3, len(method.design.names), dtype=own.dtype)
    try:
        with warnings.catch_warnings(action="ignore"):
            traced = torch.onnx.export(
                own.module.cpu(),
                (example,),
                dynamic_shapes=({0: "rows"},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise CosiloError(
            "PyTorch cannot write this network as ONNX. Export its weights as .safetensors. "
            f"({str(error.__cause__ or error).partition(chr(10))[0]})"
        ) from None
    graph = compose.add_prefix(traced.model_proto, "network/").graph
    (given,), (outputs,) = graph.input, graph.output
    op.nodes.append(
        helper.make_node("Cast", [value], [given.name], to=given.type.tensor_type.elem_type)
    )
    op.nodes += graph.node
    op.constants += graph.initializer
    return op("Reshape", op("Cast", outputs.name, to=DOUBLE), [-1, method.width(model)])


def network(op: Graph, inputs: Inputs, method: Neural[Any], model: Arrays) -> str:
    terms = inputs.terms(method.design)
    value = op("Div", terms, op("Sqrt", op("Add", op("Pow", op("Div", terms, REACH), 2.0), 1.0)))
    if isinstance(method, Mlp):
        return _perceptron(op, method, model, value)
    assert isinstance(method, RecipeLearner)
    return op("Add", _traced(op, method, model, value), model.get("shift", 0.0))
