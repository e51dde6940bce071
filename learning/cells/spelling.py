"""When two spellings mean the same column, level or missing value."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

import polars as pl

SPACES = " \t\r\n\xa0\u2007\u2009\u200b\u202f\u3000\ufeff"
MISSING = ("", "NA", "NULL", "NaN")
MISSING_FOLDED = ("", "na", "null", "nan", "n/a", "#n/a", "<na>")
TRUTHS = {"true": Decimal(1), "false": Decimal(0), "yes": Decimal(1), "no": Decimal(0)}

Key = str | Decimal

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,3})?")
# A non-breaking space, and the full-width letters and digits of East Asian keyboards.
_PLAIN = {0xA0: 0x20} | {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def fold(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip(SPACES)).translate(_PLAIN).casefold()


def key(text: str, decimal: str = ".") -> Key:
    """What `1`, `1.0` and ` 1 ` have in common, or `Male` and `male`."""
    folded = fold(text)
    number = folded.replace("\u2212", "-")
    if not _NUMBER.fullmatch(number) or (_GROUPED.fullmatch(number) and decimal not in number):
        return folded
    return Decimal(number.replace(",", "."))


def is_word(text: str) -> bool:
    """Whether it is neither missing nor a number."""
    return isinstance(key(text), str) and fold(text) not in MISSING_FOLDED


def loose_key(text: str, decimal: str = ".") -> Key:
    """As `key`, with yes and true as 1, and no and false as 0."""
    return TRUTHS.get(fold(text), key(text, decimal))


class Spellings:
    """Finds a word among some: as written if it is there, else by its `key`."""

    def __init__(self, words: Iterable[str], decimal: str = ".") -> None:
        self.decimal = decimal
        self.words = set(words)
        self.by_key: dict[Key, list[str]] = {}
        for word in sorted(self.words):
            self.by_key.setdefault(key(word), []).append(word)

    def find(self, text: str) -> list[str]:
        for written in (text, text.strip(SPACES)):
            if written in self.words:
                return [written]
        return self.by_key.get(key(text, self.decimal), [])


def positions(name: str, header: list[str]) -> list[int]:
    """Where a column is in a header. Case counts only if it tells two columns apart."""
    wanted = name.strip(SPACES)
    if exact := [i for i, cell in enumerate(header) if cell.strip(SPACES) == wanted]:
        return exact
    wanted = fold(name)
    return [i for i, cell in enumerate(header) if fold(cell) == wanted]


def as_text(cells: pl.Series) -> pl.Series:
    """Cells of any plain type as a CSV file would spell them."""
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if cells.dtype == pl.Datetime:
        return cells.cast(pl.String).str.replace(r"( 00:00:00)?(\.0+)?$", "")
    if cells.dtype == pl.Duration:
        return cells.dt.to_string()
    return cells.cast(pl.String)
