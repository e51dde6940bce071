"""What one cell means in a column of levels or of yes and no."""

from collections.abc import Collection
from decimal import Decimal

from .columns import Column
from .spelling import MISSING, MISSING_FOLDED, TRUTHS, Key, Spellings, fold, key, loose_key

# A meaning is a position among the levels, None for missing, or one of these faults.
UNKNOWN, AMBIGUOUS = -1, -2

_INITIALS = {"y": Decimal(1), "t": Decimal(1), "n": Decimal(0), "f": Decimal(0)}


class Levels:
    """A declared level wins over the usual words for missing, so "NA" can be North America."""

    def __init__(self, column: Column, decimal: str = ".") -> None:
        self.codes = {level: code for code, level in enumerate(column.levels)}
        for level, values in column.merge.items():
            self.codes |= dict.fromkeys(values, column.levels.index(level))
        self.spellings = Spellings(self.codes, decimal)
        # Formats differ in whether they keep a flag as true and false or as 1 and 0.
        self.is_flag = {key(word) for word in self.codes} <= {0, 1, "true", "false"}

    def meaning(self, cell: str) -> int | None:
        words = self.spellings.find(cell)
        if not words and self.is_flag and key(cell) in (0, 1, "true", "false"):
            words = [word for word in self.codes if loose_key(word) == loose_key(cell)]
        codes = {self.codes[word] for word in words}
        if not codes:
            return None if fold(cell) in MISSING_FOLDED else UNKNOWN
        if len(codes) > 1 or (cell in MISSING and cell not in words):
            return AMBIGUOUS
        return codes.pop()


def answer(cell: str, positive: str | None, decimal: str = ".") -> Key:
    """What a cell of a binary column says. Beside a yes or a 1, "N", "no" and 0 say the same."""
    value = loose_key(cell, decimal)
    return _INITIALS.get(fold(cell), value) if loose_key(positive or "1") in (0, 1) else value


def truth(
    cell: str, positive: str | None, decimal: str = ".", negative: Collection[str] = ()
) -> int | None:
    value = answer(cell, positive, decimal)
    wanted = None if positive is None else loose_key(positive)
    if value == wanted:
        return 1
    if value in (answer(word, positive) for word in negative):
        return 0
    if fold(cell) in MISSING_FOLDED:
        return None
    if negative:
        return 1 if wanted is None and value == 1 else UNKNOWN
    if wanted is None:
        return int(value) if value in (0, 1) else UNKNOWN
    # "All the rest" must not swallow a "?", nor a site that has numbers where others have words.
    assert positive is not None
    if isinstance(wanted, str):
        is_sign = not any(map(str.isalnum, cell)) and any(map(str.isalnum, positive))
        return UNKNOWN if is_sign or isinstance(key(cell, decimal), Decimal) else 0
    if fold(positive) in TRUTHS and isinstance(value, str):
        return 0 if any(map(str.isalpha, value)) else UNKNOWN
    if isinstance(value, str) or (fold(positive) in TRUTHS and value not in (0, 1)):
        return UNKNOWN
    return int(value == wanted)
