"""A frame's rows as a recipe's examples. An image is read when it is asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from ....core.arrays import Array
from ....core.images import decoded
from .recipe import Example

_CACHE_BYTES = 32 << 20
_ENTRY_BYTES = 400  # what Python needs for an entry, besides its values


class ImageCache:
    """The first few decoded images, so that a small set is decoded once a run."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, bool], Array] = {}
        self._room = _CACHE_BYTES

    def read(self, address: str, labels: bool) -> Array:
        if (values := self._held.get((address, labels))) is None:
            values = decoded(address, labels)
            if (size := values.nbytes + len(address) + _ENTRY_BYTES) <= self._room:
                self._held[address, labels], self._room = values, self._room - size
        return values


@dataclass(frozen=True)
class Images:
    addresses: pl.Series
    cache: ImageCache
    labels: bool = False  # a target's values are left as they are stored
    deepest: int = 2  # and so are those of a picture with more bytes a value than this

    def __getitem__(self, row: int) -> Array:
        return self._floats(self.cache.read(self.addresses[row], self.labels))

    def batch(self, rows: Array) -> Array:
        each = [self.cache.read(address, self.labels) for address in self.addresses.gather(rows)]
        if len({values.dtype for values in each}) == 1:
            return self._floats(np.stack(each))
        return np.stack([*map(self._floats, each)])

    def _floats(self, values: Array) -> Array:
        if self.labels or values.dtype.kind != "u" or values.itemsize > self.deepest:
            return values.astype(np.float32, order="C")
        return np.asarray(np.divide(values, 256**values.itemsize - 1, dtype=np.float32, order="C"))


@dataclass(frozen=True)
class BlankMasks:
    """The target of rows that are to be predicted, so that a recipe prepares them as any other."""

    images: Images | None

    def __getitem__(self, row: int) -> Array:
        shape = self.images[row].shape[1:] if self.images else (1, 1)
        return np.zeros((1, *shape), np.float32)


class SiloExamples(Sequence[Example]):
    def __init__(self, columns: list[Any], size: int) -> None:
        self.columns, self._size = columns, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, row: Any) -> Any:
        row = range(self._size)[row]
        return tuple(column[row] for column in self.columns)

    def batch(self, rows: Array) -> Example:
        """Text comes as a list, and all else stacked."""
        return tuple(_stacked(column, rows) for column in self.columns)

    def in_order(self, size: int) -> Iterator[Array]:
        return (np.arange(at, min(at + size, len(self))) for at in range(0, len(self), size))


def _stacked(column: Any, rows: Array) -> Any:
    if isinstance(column, np.ndarray):
        return column[rows]
    if isinstance(column, Images):
        return column.batch(rows)
    cells = [column[row] for row in rows.tolist()]
    return cells if isinstance(column, pl.Series) else np.stack(cells)
