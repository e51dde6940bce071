"""Cells whose stored value is not what a person sees in the sheet."""

import re
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum


class Doubt(Enum):
    """Each value completes the sentence "Column 'x' has"."""

    UNCALCULATED = (
        "a formula whose result is not stored. Open the workbook in Excel or LibreOffice, "
        "recalculate it and save it."
    )
    FAILED = "a formula that ends in an error. Correct it."
    MERGED = "a cell that is merged over several rows. Unmerge it, and give each row its value."
    PERCENT = (
        "a cell shown as a percentage, which could stand for the percent or the fraction. Write "
        "plain numbers. If all its cells are percentages, `scale` in the silo's file can say "
        "which: 100 for the percent, 1 for the fraction."
    )


class Doubts:
    """The rows of each kind of doubt in each column, both counted from 0."""

    def __init__(self) -> None:
        self.rows: defaultdict[tuple[Doubt, int], list[int]] = defaultdict(list)

    def add(self, doubt: Doubt, rows: Iterable[int], columns: Iterable[int]) -> None:
        for column in columns:
            self.rows[doubt, column].extend(rows)


def is_percentage(number_format: str) -> bool:
    """A quoted or escaped percent sign is only a suffix, and does not multiply by 100."""
    return "%" in re.sub(r'"[^"]*"|[\\_*].|\[[^]]*]', "", number_format)


def column_name(column: int) -> str:
    letters, column = "", column + 1
    while column:
        column, letter = divmod(column - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return letters
