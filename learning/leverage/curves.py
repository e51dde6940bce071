"""The leverage test of a curve's steps, against all that the table's earlier curves have shown.

Each curve's own steps cover `min_cell` patients. But two curves with other groups, cohorts or
units of time can differ by one patient within a step. Here times are left out, and not patients.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.errors import CosiloError
from ..method import Array, Arrays, Sum, Sums
from .history import WAIVE
from .ladders import MOST_CELLS, Cells, Ladders

_PASSES = 12
_NOTHING = 1e-9  # a variance that is rounding error, among columns of length one
_WANTED = 0.4  # how readily a time that the study asks for is blamed, beside any other


class Edges(NamedTuple):
    """One ladder's."""

    ticks: Array  # rising; a cell holds the rows from one of them up to the next
    times: Array  # the number of the published time that each stands for


def _whitener(products: Array) -> Array:
    values, vectors = np.linalg.eigh(products)
    return np.asarray(vectors[:, values > _NOTHING] / np.sqrt(values[values > _NOTHING]))


def _packed(ladders: Sequence[Edges], kept: Array) -> Arrays:
    own = [edges.ticks[kept[edges.times]] for edges in ladders]
    return {"edges": np.concatenate(own), "ends": np.cumsum([len(ticks) for ticks in own])}


class _Span:
    """What each new edge adds to the earlier cells and to the ladders' totals."""

    def __init__(self, half: Array, first: int, ladders: Sequence[Edges]) -> None:
        owners = np.repeat(np.arange(len(ladders)), [len(edges.ticks) + 1 for edges in ladders])
        size, cells = first + len(owners), np.arange(len(owners))
        products = np.zeros((size, size))
        products[np.triu_indices(size)] = half
        products += np.triu(products, 1).T
        # A column for each cell: the rows up to its end. That of a ladder's last is its total.
        columns = np.eye(size)
        columns[first:, first:] = (owners[:, None] == owners) & (cells[:, None] <= cells)
        lengths = np.sqrt(np.maximum((columns * (products @ columns)).sum(axis=0), 1))
        is_edge = np.concatenate([np.zeros(first, bool), owners[:-1] == owners[1:], [False]])
        known, edges = (columns[:, some] / lengths[some] for some in (~is_edge, is_edge))
        self.known = known @ _whitener(known.T @ products @ known)
        self._rest = edges - self.known @ (self.known.T @ products @ edges)
        self._products, self._lengths = self._rest.T @ products @ self._rest, lengths[is_edge]
        self.is_new = self._products.diagonal() > _NOTHING

    def added(self, edges: Array, weights: Array) -> Arrays:
        """An orthonormal basis of what some edges add, and each one's part in its directions."""
        whitener = _whitener(self._products[np.ix_(edges, edges)])
        blame = np.zeros((whitener.shape[1], len(edges)))
        blame[:, edges] = whitener.T * (weights / self._lengths)[edges]
        return {"known": self.known, "added": self._rest[:, edges] @ whitener, "blame": blame}


class StepAudit:
    def __init__(self, ladders: Ladders) -> None:
        cells = Cells(ladders)
        counted = "how many patients each step shares with each of the table's earlier curves"
        self._taken = Sum(cells.taken, "how many steps those earlier curves have", name="steps")
        self._products = Sum(cells.products, counted, name="steps")
        high = "which times would single a patient out"
        self._verdict = Sum(cells.verdict, high, name="steps", times=_PASSES)
        self._remember = Sum(cells.remember, "that all remember this curve", name="steps")
        self.sums = [self._taken, self._products, self._verdict, self._remember]

    def _cleared(self, shown: Arrays, span: _Span, times: Array, wanted: Array) -> Sums[Array]:
        kept, weights = np.ones(len(wanted), bool), np.where(wanted, _WANTED, 1)[times]
        for _ in range(_PASSES):
            if not (edges := kept[times] & span.is_new).any():
                return kept
            flags = (yield from self._verdict(shown | span.added(edges, weights)))["flags"]
            if not flags.any():
                return kept
            kept[times[flags > 0]] = False
        kept[times[span.is_new]] = False
        return kept

    def run(
        self, shown: Arrays, ladders: Sequence[Edges], wanted: Array, waived: bool
    ) -> Sums[Array]:
        """Which of the times may be published. `wanted` flags those that the study asks for."""
        kept = np.ones(len(wanted), bool)
        total = yield from self._taken(whole := shown | _packed(ladders, kept))
        taken, repeated = total["flags"]
        if (repeated == total.silos).any():
            return kept
        first = np.flatnonzero(taken).max(initial=0)
        if first and first + len(whole["edges"]) + len(ladders) > MOST_CELLS:
            if not waived:
                raise CosiloError(
                    f"With the table's earlier curves, this one would make over {MOST_CELLS:,} "
                    f"steps, which is as many as can be tested. To forget them, {WAIVE}."
                )
            first = np.int64(0)
        whole["first"] = np.array(first)
        if first and not waived:
            span = _Span((yield from self._products(whole))["products"], int(first), ladders)
            times = np.concatenate([edges.times for edges in ladders])
            kept = yield from self._cleared(whole, span, times, wanted)
            if not (kept[times] & span.is_new).any():
                return kept
        yield from self._remember(whole | _packed(ladders, kept))
        return kept
