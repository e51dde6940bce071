"""Reading the files that users write."""

import tomllib
from pathlib import Path

from ..learning.settings import S, validate
from ..privacy.errors import CosiloError

MAX_FILE_BYTES = 1 << 20


def load_toml(kind: type[S], source: Path) -> S:
    try:
        with source.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CosiloError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_FILE_BYTES:
        raise CosiloError(f"{source} is over {MAX_FILE_BYTES >> 20} MiB; is it the right file?")
    try:
        given = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise CosiloError(f"{source} is not UTF-8 text; save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise CosiloError(
            f"{source} is not valid TOML: {error}. Correct that line; text goes in straight "
            "quotes, a Windows path in 'single quotes', and pasted spaces may need retyping."
        ) from None
    except RecursionError:
        raise CosiloError(f"{source} is nested too deeply; is it the right file?") from None
    return validate(kind, given, str(source))
