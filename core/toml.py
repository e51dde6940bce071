"""Reading the files that users write."""

import re
import tomllib
import unicodedata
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
    text = read_text(source)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise CosiloError(f"{source} is not valid TOML: {error}. {_remedy(text, error)}") from None
    except RecursionError:
        raise CosiloError(f"{source} is nested too deeply; is it the right file?") from None


def _remedy(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Names what the parser stopped at, if that is invisible or looks like something else."""
    found = ""
    if place := re.search(r"line (\d+), column (\d+)\)$", str(error)):
        line, at = text.replace("\r\n", "\n").split("\n")[int(place[1]) - 1], int(place[2]) - 1
        # A text that a curly quote was meant to close runs on to the end of its line.
        found = line[at : at + 1] or "".join(re.findall("[\u2019\u201d]", line)[-1:])
    name = f"U+{ord(found):04X} {unicodedata.name(found, '')}".strip() if found else ""
    if found == "\r":
        return (
            "Its lines end in a carriage return alone; save it with Unix or Windows line endings."
        )
    if found == "`":
        return "That is a backtick, as Markdown puts around code; remove it."
    if found.isascii():
        return "Correct that line; text goes in straight quotes, a Windows path in 'single quotes'."
    if found.isspace():
        return f"That is a non-breaking or other special space ({name}); type a plain space."
    if not found.isprintable():
        return f"That is an invisible character ({name}); type the line again."
    if "QUOTATION" in name:
        return f"That is a curly quote ({name}); type a straight one."
    return f"That is {found!r} ({name}); type the plain character, or put the text in quotes."


def load_toml(kind: type[S], source: Path) -> S:
    return validate(kind, read_toml(source), str(source))
