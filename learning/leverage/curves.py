"""The leverage test of a curve's steps, against all that the table's earlier curves have shown.

Each curve's own steps cover `min_cell` patients. But two curves with other groups, cohorts or
units of time can differ by one patient within a step. Here times are left out, and not patients.
A step can also differ by one patient from a column of a table or a model, or have one whose weight
stands out. So the steps are then tested jointly with those, at the limit of an outcome.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from ...core.errors import CosiloError
from ..method import Array, Arrays, Rows, Sum, Sums
from ..method.rules import Counts
from .exposure import OUTCOME_LIMIT
from .history import WAIVE, Overlap
from .ladders import (
    MOST_CELLS,
    Block,
    Ladders,
    StepCells,
    joined,
    joint_products,
    singled_out,
    taken,
)
from .layout import SUMMED, Layout, unpacked
from .screening import screening_of
from .spans import lengths_of, squares, symmetric

_PASSES = 12
_NOTHING = 1e-9  # a variance that is rounding error, among columns of length one
_WANTED = 0.4  # how readily a time that the study asks for is blamed, beside any other


class Edges(NamedTuple):
    """The times at which one ladder is parted into cells."""

    ticks: Array  # rising; a cell holds the rows from one of them up to the next
    times: Array  # the number of the published time that each stands for
    weighted: bool = False

    def among(self, kept: Array) -> "Edges":
        return self._replace(ticks=self.ticks[kept[self.times]], times=self.times[kept[self.times]])


def _whitener(products: Array) -> Array:
    values, vectors = np.linalg.eigh(products)
    return np.asarray(vectors[:, values > _NOTHING] / np.sqrt(values[values > _NOTHING]))


def _parted(products: Array, known: Array, new: Array) -> tuple[Array, Array]:
    """An orthonormal basis of the `known` columns, and the `new` ones less their part in that."""
    basis = known @ _whitener(known.T @ products @ known)
    return basis, new - basis @ (basis.T @ products @ new)


def _fitting(times: Array, wanted: Array, room: int) -> Array:
    """As many times as there is `room` for their edges: the wanted, and others from all over."""
    order = np.lexsort((np.arange(len(wanted)) * (5**0.5 - 1) / 2 % 1, ~wanted))
    fits = np.bincount(times, minlength=len(wanted))[order].cumsum() <= room
    return np.asarray(fits[order.argsort()])


def _packed(ladders: Sequence[Edges], kept: Array) -> Arrays:
    own = [edges.among(kept).ticks for edges in ladders]
    return {"edges": np.concatenate(own), "ends": np.cumsum([len(ticks) for ticks in own])}


class _Span:
    """What each new edge adds to the earlier cells and to the ladders' totals."""

    def __init__(self, half: Array, first: int, ladders: Sequence[Edges]) -> None:
        owners = np.repeat(np.arange(len(ladders)), [len(edges.ticks) + 1 for edges in ladders])
        size, cells = first + len(owners), np.arange(len(owners))
        products = symmetric(half, size)
        # A column for each cell: the rows up to its end. That of a ladder's last is its total.
        columns = np.eye(size)
        columns[first:, first:] = (owners[:, None] == owners) & (cells[:, None] <= cells)
        lengths = lengths_of((columns * (products @ columns)).sum(axis=0))
        is_edge = np.concatenate([np.zeros(first, bool), owners[:-1] == owners[1:], [False]])
        known, edges = (columns[:, some] / lengths[some] for some in (~is_edge, is_edge))
        self.known, self._rest = _parted(products, known, edges)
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
        cells = StepCells(ladders)
        counted = "how many patients each step shares with each of the table's earlier curves"
        self._taken = Sum(cells.taken, "how many steps those earlier curves have", name="steps")
        self._products = Sum(cells.products, counted, name="steps")
        high = "which times would single a patient out"
        self._verdict = Sum(cells.verdict, high, name="steps", times=_PASSES)
        jointly = "the steps' products with any weights, and with the table's other releases"
        self._joint_products = Sum(cells.joint_products, jointly, name="steps")
        self._joint_verdict = Sum(cells.joint_verdict, high, name="steps", times=_PASSES)
        self._remember = Sum(cells.remember, "that all remember this curve", name="steps")
        self.sums = [self._taken, self._products, self._verdict]
        self.sums += [self._joint_products, self._joint_verdict, self._remember]

    def _cleared(
        self, verdict: Sum, shown: Arrays, span: _Span, times: Array, wanted: Array, kept: Array
    ) -> Sums[Array]:
        shown, kept = shown | {"tried": kept}, kept.copy()
        weights = np.where(wanted, _WANTED, 1)[times]
        for _ in range(_PASSES):
            if not (edges := kept[times] & span.is_new).any():
                return kept
            flags = (yield from verdict(shown | span.added(edges, weights)))["flags"]
            if not flags.any():
                return kept
            kept[times[flags > 0]] = False
        kept[times[span.is_new]] = False
        return kept

    def run(
        self, shown: Arrays, ladders: Sequence[Edges], wanted: Array, counts: Counts
    ) -> Sums[Array]:
        """Which of the times may be published. `wanted` flags those that the study asks for."""
        releases, kept = (
            np.frombuffer(counts.releases.encode(), np.uint8),
            np.ones(len(wanted), bool),
        )
        columns = sum(len(release.roles) for release in unpacked(releases))
        weighted, waived = any(edges.weighted for edges in ladders), counts.waived
        if jointly := (columns or weighted) and not waived:
            times = np.concatenate([edges.times for edges in ladders])
            kept = _fitting(times, wanted, MOST_CELLS - len(ladders))
            ladders = [edges.among(kept) for edges in ladders]
        total = yield from self._taken(whole := shown | _packed(ladders, kept))
        used, repeated = total["flags"]
        if (repeated == total.silos).any():
            return kept
        first = int(np.flatnonzero(used).max(initial=0))
        if first and first + len(whole["edges"]) + len(ladders) > MOST_CELLS:
            if not waived:
                raise CosiloError(
                    f"With the table's earlier curves, this one would make over {MOST_CELLS:,} "
                    f"steps, which is as many as can be tested. To forget them, {WAIVE}."
                )
            first = 0
        whole |= {"first": np.array(first), "releases": releases}
        times, spans = np.concatenate([edges.times for edges in ladders]), list[_Span]()

        def is_new() -> bool:
            return not spans or any((kept[times] & span.is_new).any() for span in spans)

        if first and not waived:
            span = _Span((yield from self._products(whole))["products"], first, ladders)
            kept = yield from self._cleared(self._verdict, whole, span, times, wanted, kept)
            spans.append(span)
        if jointly and (weighted or is_new()):
            products = (yield from self._joint_products(whole))["products"]
            span = _Span(products, columns + first, ladders)
            kept = yield from self._cleared(self._joint_verdict, whole, span, times, wanted, kept)
            spans.append(span)
        if not first or is_new():
            yield from self._remember(whole | _packed(ladders, kept))
        return kept


class ColumnAudit:
    """The other way round: a study's columns, beside the steps of the table's earlier curves."""

    def __init__(self, exact: bool) -> None:
        step = partial(Sum, name="count", exact=exact, opening=True, optional=True)
        self.sums = [
            step(self._taken, "how many steps the table's earlier curves have"),
            step(self._products, "the products of those steps with the terms and outcomes"),
            step(self._verdict, "whether they would single a patient out"),
        ]

    def _taken(self, shown: Arrays, rows: Rows) -> Arrays:
        return {"flags": taken(screening_of(rows).curves())}

    def _joined(self, shown: Arrays, rows: Rows) -> tuple[Iterator[Block], int, int]:
        screening, size = screening_of(rows), int(shown["size"])
        memory, entries, layout = screening.stage(1, shown)
        entries = [*compress(entries, layout.of(SUMMED))]
        curves = [own for own in screening.curves() if own["first"] + own["size"] <= size]
        return joined(memory, entries, curves, size), len(entries), size

    def _products(self, shown: Arrays, rows: Rows) -> Arrays:
        return joint_products(*self._joined(shown, rows))

    def _verdict(self, shown: Arrays, rows: Rows) -> Arrays:
        parts = [shown["known"], shown["added"]]
        blocks = ([squares(b.times(part)) for part in parts] for b in self._joined(shown, rows)[0])
        high = any(singled_out(before, added, OUTCOME_LIMIT).any() for before, added in blocks)
        if not high:
            screening_of(rows).note_steps_clear()
        return {"silos": np.array(high, np.int64)}

    def run(self, shown: Arrays, layout: Layout) -> Sums[None]:
        """Refuses a study that singles anyone out. None can be left out: the curves have them."""
        size = np.flatnonzero((yield from self.sums[0]())["flags"]).max()
        new = np.append(layout.new[layout.of(SUMMED)], np.zeros(size, bool))
        total = yield from self.sums[1](shown := shown | {"size": np.array(size)})
        products = symmetric(total["products"], len(new))
        units = np.diag(1 / lengths_of(products.diagonal()))
        known, rest = _parted(products, units[:, ~new], units[:, new])
        added = rest @ _whitener(rest.T @ products @ rest)
        if (yield from self.sums[2](shown | {"known": known, "added": added}))["silos"]:
            raise Overlap(
                "Set against the steps of the table's earlier survival curves, this study's "
                "results would give away single patients. Cut follow-up only at times that those "
                f"curves show, leave the time out of its features, or {WAIVE}."
            )
