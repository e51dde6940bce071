"""Printing text that came from a study, a silo or the coordinator."""

import os
import sys
from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    """With nothing left in it that a terminal would act on."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def say(text: object = "") -> None:
    print(printable(text), flush=True)


def say_if_possible(text: object) -> None:
    """For a server, whose work goes on when its output is closed or its disk is full."""
    try:
        say(text)
    except BrokenPipeError:  # Python would fail again as it ends, when it flushes the rest
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError:
        pass


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else " ".join(printable(value).split())


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of numbers are aligned on the right."""
    rows = list(rows)
    numeric = [any(isinstance(row[i], int | float) for row in rows) for i in range(len(header))]
    say_columns([[_cell(value) for value in row] for row in [header, *rows]], numeric)


def say_columns(lines: Sequence[Sequence[str]], numeric: Sequence[bool]) -> None:
    lines = [[printable(text).replace("\n", " ") for text in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, numeric, strict=True)
        say("  " + "  ".join(c.rjust(w) if n else c.ljust(w) for c, w, n in cells).rstrip())
