"""Typed text as positions in a public word list."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from ....core.arrays import Array

CONTEXT = 3  # the tokens before a word that the model sees
WORD = r"[\p{L}\p{M}]+(?:'[\p{L}\p{M}]+)*"
_COMMAS, _STOPS = ",", ".!?;:"
_TOKEN = f"{WORD}|[{_COMMAS}{_STOPS}]"
_UNFINISHED = f"{WORD}'?$"


def folded(texts: pl.Series) -> pl.Series:
    """Lower case, with one form for accents and for the apostrophe that phones type."""
    plain = texts.str.normalize("NFC").str.to_lowercase()
    return plain.str.replace_all("\N{RIGHT SINGLE QUOTATION MARK}", "'", literal=True)


@dataclass(frozen=True)
class Examples:
    """Each word of some text, and what came before it."""

    contexts: Array  # words by CONTEXT
    words: Array
    first: Array  # whether it opens its row

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, chosen: Array | slice) -> "Examples":
        return Examples(self.contexts[chosen], self.words[chosen], self.first[chosen])


class Vocabulary:
    """The list's words, then one token for all others, then three that only give context."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = pl.Series(words, dtype=pl.String)
        self.unknown, self.start, comma, stop = range(len(words), len(words) + 4)
        self.tokens = len(words) + 4
        marks = dict.fromkeys(_COMMAS, comma) | dict.fromkeys(_STOPS, stop)
        self._texts = pl.Series([*words, *marks])
        self._codes = pl.Series([*range(len(words)), *marks.values()], dtype=pl.Int32)

    @cached_property
    def _alphabetical(self) -> tuple[list[str], Array]:
        order = self.words.arg_sort()
        return self.words.gather(order).to_list(), order.to_numpy()

    def starting_with(self, prefix: str) -> Array:
        """The positions of the words that complete it."""
        words, order = self._alphabetical
        return order[bisect_left(words, prefix) : bisect_left(words, prefix + chr(sys.maxunicode))]

    def _stream(self, texts: pl.Series) -> tuple[Array, Array]:
        """All rows' tokens, each row after CONTEXT starts, and the position where each ends."""
        tokens = texts.str.extract_all(_TOKEN)
        lengths = tokens.list.len().to_numpy().astype(np.int64)
        flat = tokens.explode().drop_nulls()
        codes = flat.replace_strict(self._texts, self._codes, default=self.unknown).to_numpy()
        starts = np.repeat(np.cumsum(lengths) - lengths, CONTEXT)
        return np.insert(codes.astype(np.int32), starts, self.start), np.cumsum(lengths + CONTEXT)

    def examples(self, texts: pl.Series) -> Examples:
        stream, ends = self._stream(folded(texts))
        places = np.flatnonzero(stream <= self.unknown)
        first = np.diff(np.searchsorted(ends, places, side="right"), prepend=-1) > 0
        return Examples(_before(stream, places), stream[places], first)

    def prompts(self, texts: pl.Series) -> tuple[Array, pl.Series]:
        """For each text, the context of the word being typed, and its letters so far."""
        texts = folded(texts)
        stream, ends = self._stream(texts.str.replace(_UNFINISHED, ""))
        return _before(stream, ends), texts.str.extract(_UNFINISHED, 0).fill_null("")


def _before(stream: Array, places: Array) -> Array:
    return np.asarray(stream[places[:, None] + np.arange(-CONTEXT, 0)])
