"""A silo's side of the test of curves: each patient's cells, in this curve and in earlier ones.

A ladder is some rows, such as one group's events, parted into cells by rising edges of time. A
curve publishes the number in each cell. A table's cells are numbered in turn, alike in all silos.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.arrays import within
from ...core.errors import CosiloError
from ..method import Array, Arrays, Rows
from .coordinates import LIMIT, SLACK
from .screening import screening_of
from .spans import squares, triangle

MOST_CELLS = 3000  # of a table's curves; a silo sends half of their square in one sum
_PATIENTS_AT_ONCE = 4096

# For each ladder, its rows of the table and their times.
Ladders = Callable[[Arrays, Rows], Sequence[tuple[Array, Array]]]


class Cells:
    """Each sum is shown the ladders' `edges`, and the `ends` at which to part them."""

    def __init__(self, ladders: Ladders) -> None:
        self._ladders = ladders

    def _own(self, shown: Arrays, rows: Rows) -> Arrays:
        edges = np.split(shown["edges"], shown["ends"])[:-1]
        firsts = np.cumsum([0, *(len(own) + 1 for own in edges)])
        each = zip(ladders := self._ladders(shown, rows), edges, firsts, strict=False)
        cells = [first + own.searchsorted(times, "right") for (_, times), own, first in each]
        patients = screening_of(rows).patients()[np.concatenate([some for some, _ in ladders])]
        joined = np.concatenate(cells).astype(np.int32)
        return {"patients": patients, "cells": joined, "size": np.array(firsts[-1])}

    def _earlier(self, rows: Rows) -> list[Arrays]:
        screening = screening_of(rows)
        return screening.archive.curves(without=screening.key(rows))

    def taken(self, shown: Arrays, rows: Rows) -> Arrays:
        """Flags at the first free number, and at the first of any curve that this one repeats."""
        own, flags = self._own(shown, rows), np.zeros((2, MOST_CELLS + 1), np.int32)
        for old in self._earlier(rows):
            flags[0, min(int(old["first"] + old["size"]), MOST_CELLS)] = 1
            if all(np.array_equal(old[name], own[name]) for name in own):
                flags[1, old["first"]] = 1
        return {"flags": flags}

    def _matrix(self, shown: Arrays, rows: Rows) -> Any:
        """Z, with a row a patient and a column a cell."""
        from scipy.sparse import csr_array

        def build() -> Any:
            curves = [*self._earlier(rows), own := self._own(shown, rows) | {"first": first}]
            patients = np.concatenate([curve["patients"] for curve in curves])
            cells = np.concatenate([curve["first"] + curve["cells"] for curve in curves])
            within(size := int(first + own["size"]), MOST_CELLS)
            shape = patients.max(initial=0) + 1, size
            return csr_array((np.ones(len(cells)), (patients, cells)), shape)

        first = shown["first"]
        return rows.remember((self, int(first), shown["edges"].tobytes()), build)

    def products(self, shown: Arrays, rows: Rows) -> Arrays:
        z = self._matrix(shown, rows)
        return {"products": triangle((z.T @ z).toarray()).astype(np.int64)}

    def verdict(self, shown: Arrays, rows: Rows) -> Arrays:
        """Flags the edges that have most part in singling a patient out."""
        z, flags = self._matrix(shown, rows), np.zeros(len(shown["edges"]), np.int32)
        # Patients with the same cells have the same leverage, so one of them is enough.
        kinds = np.unique(z @ np.random.default_rng(0).random(z.shape[1]), return_index=True)[1]
        for some in np.array_split(kinds, len(kinds) // _PATIENTS_AT_ONCE + 1):
            before, added = squares(z[some] @ shown["known"]), z[some] @ shown["added"]
            limits = np.where(before < LIMIT - SLACK, LIMIT, (1 + before) / 2)
            high = (squares(added) > SLACK) & (before + squares(added) >= limits - SLACK)
            flags[np.abs(added[high] @ shown["blame"]).argmax(axis=1)] = 1
        return {"flags": flags}

    def remember(self, shown: Arrays, rows: Rows) -> Arrays:
        screening, first = screening_of(rows), shown["first"]
        later = [old for old in self._earlier(rows) if old["first"] + old["size"] > first]
        if later and not screening.waived:
            raise CosiloError("Another run drew a curve of this table meanwhile. Run this again.")
        curve = self._own(shown, rows) | {"first": first}
        screening.archive.remember_curve(screening.key(rows), curve, alone=bool(later))
        return {"silos": np.array(1)}
