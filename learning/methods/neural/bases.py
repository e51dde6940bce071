"""Finding a pretrained base. Only its JSON, vocabulary and safetensors are read: never code."""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from ....core.errors import CosiloError

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_TOKENIZER = ["tokenizer*.json", "special_tokens_map.json", "vocab.*", "merges.txt", "*.model"]
_OFFLINE = (
    "Without internet, put its folder, under the last part of its name, in the folder that the "
    "variable COSILO_BASES names."
)


@lru_cache(maxsize=8)
def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[_CONFIG, _WEIGHTS, *_TOKENIZER]))
    except Exception as error:  # the hub's client has many, from several HTTP libraries
        raise CosiloError(
            f"The base {name!r} is no folder here, and the hub did not give it "
            f"({type(error).__name__}). Correct base. {_OFFLINE}"
        ) from None


def folder_of(base: str) -> Path:
    """Where the base's files are. Its weights are pinned by hash, so any copy will do."""
    shelf = os.environ.get("COSILO_BASES")
    places = [Path(shelf, Path(base).name)] if shelf else []
    folder = next((p for p in (*places, Path(base).expanduser()) if p.is_dir()), None)
    folder = folder or _downloaded(base)
    if not all((folder / name).is_file() for name in (_CONFIG, _WEIGHTS)):
        raise CosiloError(
            f"The base {base!r} needs {_CONFIG} and one {_WEIGHTS}. A pickle, such as "
            "pytorch_model.bin, can run code and is never read: save the model as safetensors."
        )
    return folder


def config_of(base: str) -> dict[str, Any]:
    try:
        return dict(json.loads((folder_of(base) / _CONFIG).read_bytes()))
    except (OSError, TypeError, ValueError):
        raise CosiloError(
            f"The {_CONFIG} of the base {base!r} is damaged. Copy it again."
        ) from None


def weights_of(base: str) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return dict(load_file(folder_of(base) / _WEIGHTS))
    except (OSError, SafetensorError):
        raise CosiloError(
            f"The {_WEIGHTS} of the base {base!r} is damaged. Copy it again."
        ) from None
