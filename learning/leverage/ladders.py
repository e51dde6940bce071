"""A silo's side of the test of curves: each patient's cells, in this curve and in earlier ones.

A ladder is some rows, such as one group's events, parted into cells by rising edges of time. A
curve publishes the number in each cell, or their summed weights. A table's cells are numbered in
turn, alike in all silos.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import within
from ...core.errors import CosiloError
from ..cells.columns import ROW
from ..method import Array, Arrays, Method, Rows
from ..weighting.weighting import weighting_of
from .coordinates import LIMIT, SLACK, protected
from .exposure import OUTCOME_LIMIT
from .layout import unpacked
from .memory import Entry, Memory
from .pieces import added_pieces
from .screening import screening_of
from .spans import squares, triangle

MOST_CELLS = 3000  # of a table's curves; a silo sends half of their square in one sum
_PATIENTS_AT_ONCE = 4096


class Ladder(NamedTuple):
    rows: Array  # of the table
    times: Array
    weights: Array | None = None  # ladders that have them come after the others


Ladders = Callable[[Arrays, Rows], Sequence[Ladder]]


class Weights:
    """What a curve's steps sum besides their rows: any weights, and the pieces of derived ones."""

    def __init__(self, method: Method) -> None:
        self._method, self._weighting = method, weighting_of(method)
        column = self._weighting.column if self._weighting else None
        self._name = column.name if column else ""
        self.count = bool(self._weighting) + len(added_pieces(method, self._name))

    def values(self, shown: Arrays, rows: Rows) -> list[Array]:
        """The weights, and then each piece, with a value for each training row."""
        if self._weighting is None:
            return []
        cohort = rows.train[ROW].to_numpy()
        pieces = (rows.pieces[i][cohort] for i in added_pieces(self._method, self._name))
        return [self._weighting.weights(shown, rows.train), *pieces]


class Block(NamedTuple):
    """Some patients' rows: in the columns of the table's releases, and then in the cells."""

    columns: Array
    cells: Any  # sparse

    def times(self, matrix: Array) -> Array:
        first = self.columns.shape[1]
        return np.asarray(self.columns @ matrix[:first] + self.cells @ matrix[first:])

    def among(self, rows: Array | slice) -> "Block":
        return Block(self.columns[rows], self.cells[rows])


def _cells(curves: Sequence[Arrays], size: int, patients: int, *, weighted: bool) -> Any:
    """A sparse matrix of patients by cells. Unless `weighted`, the cells of weights are empty."""
    from scipy.sparse import csr_array

    within(size, MOST_CELLS)
    values, whose, cells = [np.zeros(0)], [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for curve in curves:
        weights = curve.get("weights", np.zeros(0))
        values += [np.ones(len(curve["cells"]) - len(weights)), weights * weighted]
        whose.append(curve["patients"])
        cells.append(curve["first"] + curve["cells"])
    rows, columns = np.concatenate(whose), np.concatenate(cells)
    shape = max(rows.max(initial=0), patients) + 1, size
    return csr_array((np.concatenate(values), (rows, columns)), shape)


def joined(
    memory: Memory, entries: Sequence[Entry | None], curves: Sequence[Arrays], size: int
) -> Iterator[Block]:
    """The releases' columns beside the curves' cells, less patients whom a waiver has exposed."""
    cells = _cells(curves, size, memory.patients.max(initial=0), weighted=True)
    for patients, columns in protected(memory, entries):
        block = Block(columns, cells[patients]).among(~np.isin(patients, memory.exposed))
        for start in range(0, len(block.columns), _PATIENTS_AT_ONCE):
            yield block.among(slice(start, start + _PATIENTS_AT_ONCE))


def joint_products(blocks: Iterable[Block], columns: int, cells: int) -> Arrays:
    products = np.zeros((columns + cells,) * 2)
    for block in blocks:
        products[:columns, :columns] += block.columns.T @ block.columns
        products[:columns, columns:] += (block.cells.T @ block.columns).T
        shared = (block.cells.T @ block.cells).tocoo()
        products[columns + shared.row, columns + shared.col] += shared.data
    return {"products": triangle(products)}


def taken(curves: Iterable[Arrays]) -> Array:
    """A flag at the number after each curve's last cell, so that a sum shows the first free one."""
    flags = np.zeros(MOST_CELLS + 1, np.int32)
    flags[[min(int(curve["first"] + curve["size"]), MOST_CELLS) for curve in curves]] = 1
    return flags


def singled_out(before: Array, added: Array, limit: float) -> Array:
    """From each patient's leverage so far, and what is added. One who was past the limit, or
    nearly past an outcome's, must get halfway on to 1."""
    halfway = (before >= limit - SLACK) | (limit == OUTCOME_LIMIT)
    limits = np.where(halfway, np.maximum((1 + before) / 2, limit), limit)
    return np.asarray((added > SLACK) & (before + added >= limits - SLACK))


class StepCells:
    """Each sum is shown the ladders' `edges`, and the `ends` at which to part them.

    The counts are tested alone, and then jointly with all weights and the table's `releases`.
    """

    def __init__(self, ladders: Ladders) -> None:
        self._ladders = ladders

    def _own(self, shown: Arrays, rows: Rows) -> Arrays:
        edges = np.split(shown["edges"], shown["ends"])[:-1]
        firsts = np.cumsum([0, *(len(own) + 1 for own in edges)])
        each = zip(ladders := self._ladders(shown, rows), edges, firsts, strict=False)
        cells = [first + own.searchsorted(ladder.times, "right") for ladder, own, first in each]
        patients = screening_of(rows).patients()[np.concatenate([own.rows for own in ladders])]
        own = {"patients": patients, "cells": np.concatenate(cells).astype(np.int32)}
        weights = [ladder.weights for ladder in ladders if ladder.weights is not None]
        own |= {"weights": np.concatenate(weights, dtype=np.float64)} if weights else {}
        return own | {"size": np.array(firsts[-1])}

    def _earlier(self, rows: Rows) -> list[Arrays]:
        screening = screening_of(rows)
        return screening.archive.curves(without=screening.key(rows))

    def taken(self, shown: Arrays, rows: Rows) -> Arrays:
        """Flags at the first free number, and at the first of any curve that this one repeats."""
        own, earlier = self._own(shown, rows), self._earlier(rows)
        repeated = np.zeros(MOST_CELLS + 1, np.int32)
        for old in earlier:
            if all(name in old and np.array_equal(old[name], own[name]) for name in own):
                repeated[old["first"]] = 1
        return {"flags": np.array([taken(earlier), repeated])}

    def _curves(self, shown: Arrays, rows: Rows) -> tuple[list[Arrays], int]:
        own = self._own(shown, rows) | {"first": shown["first"]}
        return [*self._earlier(rows), own], int(own["first"] + own["size"])

    def _key(self, shown: Arrays) -> tuple[object, ...]:
        return self, int(shown["first"]), shown["edges"].tobytes()

    def _counts(self, shown: Arrays, rows: Rows) -> Any:
        return rows.remember(
            self._key(shown), lambda: _cells(*self._curves(shown, rows), 0, weighted=False)
        )

    def _joined(self, shown: Arrays, rows: Rows) -> tuple[Iterator[Block], int, int]:
        memory, (curves, size) = screening_of(rows).released(), self._curves(shown, rows)
        entries = memory.entries(unpacked(shown["releases"]))
        return joined(memory, entries, curves, size), len(entries), size

    def products(self, shown: Arrays, rows: Rows) -> Arrays:
        z = self._counts(shown, rows)
        return {"products": triangle((z.T @ z).toarray()).astype(np.int64)}

    def joint_products(self, shown: Arrays, rows: Rows) -> Arrays:
        return joint_products(*self._joined(shown, rows))

    def _blamed(self, shown: Arrays, blocks: Iterable[Block], limit: float) -> Arrays:
        """Flags the edges that have most part in singling a patient out."""
        flags = np.zeros(len(shown["edges"]), np.int32)
        for block in blocks:
            before, added = squares(block.times(shown["known"])), block.times(shown["added"])
            high = singled_out(before, squares(added), limit)
            flags[np.abs(added[high] @ shown["blame"]).argmax(axis=1)] = 1
        return {"flags": flags}

    def verdict(self, shown: Arrays, rows: Rows) -> Arrays:
        z = self._counts(shown, rows)
        # Patients with the same cells have the same leverage, so one of them is enough.
        kinds = np.unique(z @ np.random.default_rng(0).random(z.shape[1]), return_index=True)[1]
        parts = np.array_split(kinds, len(kinds) // _PATIENTS_AT_ONCE + 1)
        return self._blamed(shown, (Block(np.zeros((len(p), 0)), z[p]) for p in parts), LIMIT)

    def joint_verdict(self, shown: Arrays, rows: Rows) -> Arrays:
        def suspects() -> list[Block]:
            """Later passes have fewer edges, which give less leverage."""
            basis, (blocks, *_) = (
                np.hstack([shown["known"], shown["added"]]),
                self._joined(shown, rows),
            )
            found = (b.among(squares(b.times(basis)) >= OUTCOME_LIMIT - SLACK) for b in blocks)
            return [block for block in found if len(block.columns)]

        key = *self._key(shown), shown["tried"].tobytes()
        return self._blamed(shown, rows.remember(key, suspects), OUTCOME_LIMIT)

    def remember(self, shown: Arrays, rows: Rows) -> Arrays:
        screening, first = screening_of(rows), shown["first"]
        later = [old for old in self._earlier(rows) if old["first"] + old["size"] > first]
        if later and not screening.waived:
            raise CosiloError("Another run drew a curve of this table meanwhile. Run this again.")
        curve = self._own(shown, rows) | {"first": first}
        screening.archive.remember_curve(screening.key(rows), curve, alone=bool(later))
        return {"silos": np.array(1)}
