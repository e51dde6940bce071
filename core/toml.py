"""Reading the files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from .errors import CosiloError
from .settings import S, validate

MAX_FILE_BYTES = 1 << 20


def read_text(source: Path) -> str:
    try:
        with source.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CosiloError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_FILE_BYTES:
        raise CosiloError(f"{source} is over {MAX_FILE_BYTES >> 20} MiB; is it the right file?")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise CosiloError(f"{source} is not UTF-8 text; save it again as UTF-8.") from None


def read_toml(source: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(source))
    except tomllib.TOMLDecodeError as error:
        raise CosiloError(
            f"{source} is not valid TOML: {error}. Correct that line; text goes in straight "
            "quotes, a Windows path in 'single quotes', and pasted spaces may need retyping."
        ) from None
    except RecursionError:
        raise CosiloError(f"{source} is nested too deeply; is it the right file?") from None


def load_toml(kind: type[S], source: Path) -> S:
    return validate(kind, read_toml(source), str(source))
