"""Keyed hashes of rows, the same on every machine and with every version of the libraries.

They never leave the silo. Text goes through BLAKE2; 64-bit words through the finaliser of
SplitMix64 (Steele et al., "Fast Splittable Pseudorandom Number Generators", 2014).
"""

import hashlib
from collections.abc import Collection

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...learning.cells.columns import ROW, UNIT

Hashes = NDArray[np.uint64]

_STRIDE = 1 << 15  # rows at a time, which stay in the processor's cache
NULL = np.uint64(0x7FF8_0000_0000_0000)  # a NaN, which no number is


def text_word(text: str, key: bytes) -> int:
    digest = hashlib.blake2b(len(key).to_bytes(4) + key + text.encode(), digest_size=8).digest()
    return int.from_bytes(digest)


def mix(words: Hashes) -> Hashes:
    """Scramble each word in place, by the finaliser of SplitMix64."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def shortened(words: Hashes) -> NDArray[np.uint32]:
    """Half as long, by multiply-shift (Dietzfelbinger et al., 1997). Uses up `words`."""
    words *= np.uint64(0x9E3779B97F4A7C15)
    return words.astype("<u8", copy=False).view("<u4")[1::2]


def words_of(column: pl.Series, key: bytes) -> Hashes:
    """A word for each cell, which depends on its value and not on its width or sign of zero."""
    if column.dtype == pl.String:
        distinct = column.drop_nulls().unique()
        hashed = pl.Series([text_word(text, key) for text in distinct], dtype=pl.UInt64)
        known = column.replace_strict(distinct, hashed, default=None, return_dtype=pl.UInt64)
        return known.fill_null(int(NULL)).to_numpy(writable=True)
    numbers = column.cast(pl.Float64).to_numpy() + 0.0
    words: Hashes = numbers.view(np.uint64)
    if column.has_nulls():
        words[np.isnan(numbers)] = NULL
    return words


def add_column(total: Hashes, words: Hashes, name: str, key: bytes) -> None:
    """Add a column to each row's hash, so that their order is irrelevant. Uses up `words`."""
    salt = np.uint64(text_word(f"column {name}", key))
    for start in range(0, len(total), _STRIDE):
        part = words[start : start + _STRIDE]
        part ^= salt
        total[start : start + _STRIDE] += mix(part)


def row_hashes(frame: pl.DataFrame, key: bytes, names: Collection[str] | None = None) -> Hashes:
    """A hash of each row of a prepared frame, whatever its position and unit."""
    total = np.full(frame.height, text_word("row", key), np.uint64)
    for column in frame:
        if column.name not in (ROW, UNIT) and (names is None or column.name in names):
            add_column(total, words_of(column, key), column.name, key)
    return mix(total)
