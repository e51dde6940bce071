"""Users' text, kept as text in MLflow's keys, in Markdown and in spreadsheets."""

import csv
import io
import re
import zlib

from ..core.results import Cell, Table

MAX_KEY = 250
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# Only where Markdown would act on it, so "R&D", "p < 0.05" and "age_group" stay as they are.
_MARKUP = re.compile(
    r"[*`\\~|$@]|^[-+#=>]|<(?=[a-zA-Z/!?])|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])"
    r"|\[(?=.*\][(\[:])|:(?=//)|(?<=www)\."
)
_NUMBER = re.compile(r"-\d+(\.\d+)?([eE][+-]?\d+)?")


def key(name: str) -> str:
    """A name that MLflow accepts. One that had to change gets a checksum, to stay distinct."""
    parts = re.sub(r"[^/\w.\- ]", "_", name).split("/")
    plain = "/".join(re.sub(r"^(\.+|$)", "_", part) for part in parts)
    if plain == name and len(name) <= MAX_KEY:
        return name
    return f"{plain[: MAX_KEY - 9]}-{zlib.crc32(name.encode()):08x}"


def markdown(text: str) -> str:
    """One line that shows as typed. MLflow's lists show it raw, so plain prose is left alone."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def headings(table: Table) -> list[str]:
    return list(dict.fromkeys(name for row in table for name in row))


def inert(cell: Cell) -> Cell:
    """OWASP's rule against CSV injection: an apostrophe before what could be a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def as_csv(table: Table) -> str:
    names, text = headings(table), io.StringIO()
    rows: list[list[Cell]] = [[*names], *([row.get(name) for name in names] for row in table)]
    csv.writer(text).writerows(map(inert, row) for row in rows)
    return text.getvalue()
