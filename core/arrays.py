"""Named arrays, and their files: the safetensors format with some JSON, which holds no code.

The format is a length, a JSON index and the raw values. Its own library copies a model twice to
write it and once to read it, which a round cannot afford, so this works on views.
"""

import json
from pathlib import Path
from types import MappingProxyType
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from .errors import CosiloError
from .record import damaged

Array = NDArray[Any]
Arrays = dict[str, Array]
NO_ARRAYS = cast(Arrays, MappingProxyType({}))

_ABOUT = "__about__"
_DTYPES = {"BOOL": np.dtype(bool)} | {
    f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype
    for dtype in map(np.dtype, ["<f2", "<f4", "<f8", *(f"<{k}{n}" for k in "iu" for n in "1248")])
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def nested(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The inverse of `nested`."""
    start = f"{prefix}."
    return {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}


def pieces(arrays: Arrays, about: object = None) -> list[memoryview]:
    """The packed bytes in parts, which share the arrays' memory."""
    note = np.frombuffer(json.dumps(about).encode(), np.uint8)
    plain = {name: np.asarray(array, order="C") for name, array in arrays.items()} | {_ABOUT: note}
    index, views, end = {}, [], 0
    for name in sorted(plain, key=lambda name: (-plain[name].itemsize, name)):  # so all are aligned
        array = plain[name]
        start, end = end, end + array.nbytes
        kind = _NAMES[array.dtype]
        index[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [start, end]}
        views.append(array.reshape(-1).view(np.uint8).data)
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *views]


def pack(arrays: Arrays, about: object = None) -> bytes:
    return b"".join(pieces(arrays, about))


def unpack(content: bytes | memoryview) -> tuple[Arrays, Any]:
    """Given a memoryview, the arrays are views of it."""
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


def read_arrays(file: Path) -> tuple[Arrays, Any]:
    try:
        return unpack(file.read_bytes())
    except CosiloError:
        raise damaged(file) from None


def within(size: int, most: int) -> None:
    """At a silo, of the size of an array that it was shown."""
    if size > most:
        raise CosiloError(
            f"The coordinator asked about {size:,} points, and the study allows {most:,}. "
            "Ask its operator to check that it runs unaltered cosilo."
        )
