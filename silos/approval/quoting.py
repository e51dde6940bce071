"""Laying out a stranger's text so that it can neither hide a line nor pass for one of ours."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from unicodedata import east_asian_width

MARGIN = 13
Facts = list[tuple[str, list[str]]]  # headings, each with its lines

# Unicode counts these as printable, but they show nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
_QUOTED = re.compile(r'"(?:\\.|[^"\\])*"')
_GLUE, _SECOND_CELL = "\0", "\1"  # free for use once a line is `_visible`


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() and not _BLANK.match(c) else ascii(c)[1:-1] for c in text)


def named(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_.'-]+", name) else quoted(name)


def names(many: Iterable[str]) -> str:
    return ", ".join(map(named, many))


def quoted(value: object) -> str:
    """A value in full, much as it is written in a study's file."""
    if isinstance(value, dict):
        return f"{{ {assigned(value)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(quoted, value))}]"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return json.dumps(value, ensure_ascii=False)


def assigned(settings: dict[str, object]) -> str:
    given = {key: value for key, value in settings.items() if value is not None}
    return ", ".join(f"{named(key)} = {quoted(value)}" for key, value in given.items())


def _wrapped(line: str, width: int) -> list[str]:
    def unbroken(text: re.Match[str]) -> str:
        return text[0].replace(" ", _GLUE) if len(text[0]) <= width - 4 else text[0]

    cells = "".join(c + _SECOND_CELL * (east_asian_width(c) in "WF") for c in _visible(line))
    parts = textwrap.wrap(
        _QUOTED.sub(unbroken, cells), width - 1, subsequent_indent="  ", break_on_hyphens=False
    )
    return [part.replace(_GLUE, " ").replace(_SECOND_CELL, "") for part in parts]


def laid_out(facts: Facts, width: int) -> Iterator[str]:
    """No line is left for the terminal to wrap, which could put its text among the headings."""
    for heading, lines in facts:
        parts = (part for line in lines for part in _wrapped(line, max(width - MARGIN, 20)))
        yield from (f"{'' if i else heading:<{MARGIN}}{part}" for i, part in enumerate(parts))
