"""Writing a model to a file, in the format that the file's name asks for."""

import json
from collections.abc import Callable
from pathlib import Path

from ...core.errors import CosiloError
from ...learning.model import Model


def _onnx(model: Model, about: dict[str, str]) -> bytes:
    from .onnx_model import onnx_of

    return bytes(onnx_of(model, about).SerializeToString())


def _safetensors(model: Model, about: dict[str, str]) -> bytes:
    from safetensors.numpy import save

    from .state_dict import state_dict_of

    tensors, more = state_dict_of(model)
    return bytes(save(tensors, about | more | {"format": "pt"}))


_FORMATS = {".onnx": _onnx, ".safetensors": _safetensors}


def format_of(file: Path) -> Callable[[Model, dict[str, str]], bytes]:
    if file.suffix.lower() not in _FORMATS:
        raise CosiloError(f"{file} names no format. End it with {' or '.join(_FORMATS)}.")
    return _FORMATS[file.suffix.lower()]


def write_model(model: Model, uri: str, file: Path) -> None:
    """The file's inputs are the model's features, so its user works out any derived ones."""
    about = {"model": uri} | (
        {"derive": json.dumps(model.analysis.derive)} if model.derivation.terms else {}
    )
    try:
        content = format_of(file)(model, about)
    except ModuleNotFoundError as error:
        raise CosiloError(
            f"Exporting needs the package {error.name}. Install cosilo's `onnx` extra."
        ) from None
    try:
        file.write_bytes(content)
    except OSError as error:
        raise CosiloError(f"{file} cannot be written: {error.strerror}. Choose another.") from None
