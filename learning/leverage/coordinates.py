"""A silo's rows of Z in an orthonormal basis of the pooled columns: leverage is squared length."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..method import Array
from .layout import SUMMED, Layout
from .memory import Entry, Memory
from .spans import Root, basis, squares

LIMIT = 0.5
SLACK = 1e-6


def protected(memory: Memory, entries: Sequence[Entry | None]) -> Iterator[tuple[Array, Array]]:
    """The blocks of Z less the patients whom a waiver has exposed, who are no cover for others."""
    for patients, block in memory.blocks(entries):
        if len(memory.exposed):
            block[np.isin(patients, memory.exposed)] = 0
        yield patients, block


class Coordinates:
    def __init__(
        self, memory: Memory, entries: Sequence[Entry | None], layout: Layout, root: Root
    ) -> None:
        self.memory, self.entries, self.layout, self.root = memory, entries, layout, root
        within, self.mixer = basis(root.matrix)
        self.columns, self.summed = within.T @ root.matrix, layout.of(SUMMED)
        self._bases: dict[bytes, Array] = {}
        self.share = np.zeros((within.shape[1],) * 2)  # this silo's part of the identity matrix
        patients, rows = [np.zeros(0, np.int64)], [self.share[:0]]
        for own, block in self.blocks():
            self.share += block.T @ block
            high = squares(block) >= LIMIT - SLACK
            patients.append(own[high])
            rows.append(block[high])
        # Fewer columns give less leverage, so only these can reach a limit in any test.
        self.suspects, self.rows = np.concatenate(patients), np.concatenate(rows)

    def blocks(self) -> Iterator[tuple[Array, Array]]:
        whitener = self.mixer / self.root.lengths[:, None]
        for patients, block in protected(self.memory, self.entries):
            yield patients, block @ whitener

    def span(self, columns: Array) -> Array:
        """An orthonormal basis of some of the columns."""
        if (key := columns.tobytes()) not in self._bases:
            self._bases[key] = basis(self.columns[:, columns])[0]
        return self._bases[key]

    def cohorts(self, columns: Array) -> Iterator[tuple[int, Array]]:
        """The places of those columns that are whole cohorts, with this silo's rows in each."""
        for place in np.flatnonzero(columns).tolist():
            if (entry := self.entries[place]) and entry.vector is None:
                yield place, np.flatnonzero(self.memory.cohorts[entry.cohort])
