"""A table whose cells are text, ready for the report and the terminal."""

from dataclasses import dataclass
from typing import NamedTuple


class PrintedRow(NamedTuple):
    cells: list[str]  # those at the end may be left out
    indented: bool = False


@dataclass(frozen=True)
class PrintedTable:
    source: str  # the stored table that has its figures in full
    title: str
    header: list[str]
    rows: list[PrintedRow]
    note: str = ""
    labels: int = 1  # how many columns, from the left, hold words and not numbers
    detail: bool = False  # a paper would put it in its supplement

    def lines(self) -> list[PrintedRow]:
        """The rows, each with a cell for every column."""
        width = len(self.header)
        return [row._replace(cells=(row.cells + [""] * width)[:width]) for row in self.rows]
