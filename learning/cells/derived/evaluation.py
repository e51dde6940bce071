"""Working a term out for every row."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase

import numpy as np
import polars as pl

from ....core.arrays import Array
from .terms import Term, apply


def _is_like(pattern: str, word: str) -> bool:
    """SQL's LIKE, by `fnmatch`, which never backtracks without bound as a regex could."""
    signs = {"%": "*", "_": "?"}
    return fnmatchcase(word, re.sub(r"[%_*?[]", lambda s: signs.get(s[0], f"[{s[0]}]"), pattern))


class Evaluator:
    """Works terms out. `read` gives an input's cells: folded words for a text, or numbers."""

    def __init__(self, read: Callable[[Term], pl.Series], height: int) -> None:
        self._read, self._height = read, height
        self._inputs: dict[Term, Array] = {}
        self._words: dict[str, float] = {}

    def _code(self, value: str | float | None) -> float:
        if isinstance(value, str):
            return self._words.setdefault(value, float(len(self._words)))
        return np.nan if value is None else value

    def _input(self, term: Term) -> Array:
        if term not in self._inputs:
            cells = self._read(term)
            if term.kind == "text" and cells.count():
                codes = {word: self._code(word) for word in cells.drop_nulls().unique()}
                cells = cells.replace_strict(codes, default=None, return_dtype=pl.Float64)
            self._inputs[term] = cells.cast(pl.Float64).to_numpy()
        return self._inputs[term]

    def _values(self, term: Term) -> Array:
        if term.op == "constant":
            return np.array(self._code(term.value))
        if term.op == "input":
            return self._input(term)
        args = [self._values(arg) for arg in term.args]
        if term.op == "one_of":
            wanted = [self._code(value) for value in term.value]
        elif term.op == "like":
            wanted = [code for word, code in self._words.items() if _is_like(term.value, word)]
        else:
            return apply(term.op, *args)
        return np.where(np.isnan(args[0]), np.nan, np.isin(args[0], wanted))

    def values(self, term: Term) -> Array:
        return np.broadcast_to(self._values(term), self._height)

    def column(self, term: Term) -> pl.Series:
        values = pl.Series(self.values(term) + 0.0, dtype=pl.Float64, nan_to_null=True)
        if term.kind != "text":
            return values
        return pl.Series(list(self._words), dtype=pl.String).gather(values.cast(pl.Int64))
