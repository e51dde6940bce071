"""An ONNX graph that is written as arithmetic. Its numbers are float64, as cosilo's are."""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET, ML, _ML_OPSET = 18, "ai.onnx.ml", 5
DOUBLE, STRING = TensorProto.DOUBLE, TensorProto.STRING


class Graph:
    """A value is a name. Anything else that an operator is given becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._names = (f"cosilo/{number}" for number in itertools.count())

    def input(self, name: str, kind: int) -> str:
        """Adds an input that has a value for each row."""
        self._inputs.append(helper.make_tensor_value_info(name, kind, ["rows"]))
        return name

    def output(self, name: str, value: str, kind: int = DOUBLE) -> None:
        name += "_" * any(name == given.name for given in self._inputs)
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, kind, ["rows"]))

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float64) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, name := next(self._names)))
        return name

    def __call__(self, operator: str, *values: Any, **attributes: Any) -> str:
        inputs = [value if isinstance(value, str) else self.constant(value) for value in values]
        self.nodes.append(
            helper.make_node(operator, inputs, [name := next(self._names)], **attributes)
        )
        return name

    def column(self, value: str) -> str:
        return self("Unsqueeze", value, [1])

    def model(self, name: str, about: dict[str, str]) -> Any:
        graph = helper.make_graph(self.nodes, name, self._inputs, self._outputs, self.constants)
        domains = {"": OPSET, ML: _ML_OPSET}
        imports = [helper.make_opsetid(*each) for each in domains.items()]
        model = helper.make_model(
            graph, opset_imports=imports, producer_name="cosilo", ir_version=10
        )
        helper.set_model_props(model, about)
        onnx.checker.check_model(model)
        return model
