"""A fitted model, and the one file in which it is stored and sent."""

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import safetensors.numpy

from ..privacy.errors import CosiloError
from .method import Predictor, method_for
from .phase import Arrays
from .settings import validate
from .study import Analysis

FORMAT = 1
_ABOUT = "__about__"
_DTYPES = {"BOOL": "?"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


def pack(arrays: Arrays, about: object = None) -> bytes:
    """Arrays and some JSON as safetensors, a format that holds no code."""
    note = np.frombuffer(json.dumps(about).encode(), np.uint8)
    plain = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(plain | {_ABOUT: note})


def unpack(content: bytes | memoryview) -> tuple[Arrays, object]:
    """The arrays are views of a memoryview: safetensors' own reader would copy a large model."""
    buffer = content if isinstance(content, memoryview) else memoryview(bytearray(content))
    try:
        start = 8 + int.from_bytes(buffer[:8], "little")
        arrays = {}
        for name, entry in json.loads(bytes(buffer[8:start])).items():
            part = buffer[start:][slice(*entry["data_offsets"])]
            arrays[name] = np.frombuffer(part, _DTYPES[entry["dtype"]]).reshape(entry["shape"])
        return arrays, json.loads(arrays.pop(_ABOUT).tobytes())
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CosiloError("A file of arrays is damaged; restore it from a backup.") from None


@dataclass(frozen=True)
class Model:
    analysis: Analysis
    arrays: Arrays

    @cached_property
    def method(self) -> Predictor:
        method = method_for(self.analysis)
        if not isinstance(method, Predictor):
            raise CosiloError(f"Kind {self.analysis.model.kind!r} gives tables, not a model.")
        return method

    def to_bytes(self) -> bytes:
        about = {"format": FORMAT, "analysis": self.analysis.model_dump(mode="json")}
        return pack(self.arrays, about)

    @classmethod
    def from_bytes(cls, content: bytes | memoryview) -> "Model":
        arrays, about = unpack(content)
        if not isinstance(about, dict) or about.get("format") != FORMAT:
            raise CosiloError("This model was written by a newer cosilo; upgrade to open it.")
        return cls(validate(Analysis, about.get("analysis"), "The model's study"), arrays)
