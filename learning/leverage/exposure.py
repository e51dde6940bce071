"""At a silo: which of its patients the columns of Z single out, given a root of the pooled Z'Z."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from ..method import Array
from .layout import SUMMED, TERMS, Layout
from .memory import Entry, Memory
from .published import Role
from .spans import Root, basis, outside, squares

LIMIT = 0.5
# Outcomes and described numbers are often skewed, and no reader knows them, to use as weights.
OUTCOME_LIMIT = 0.9
_NEARLY = 0.8  # the share of a combination that is one silo's, under which it is well mixed
_SLACK = 1e-6
_ANY = 1e-9  # a leverage that is more than rounding error


class Exposure:
    """Rows are held in an orthonormal basis of the columns, where leverage is squared length."""

    def __init__(
        self,
        memory: Memory,
        entries: Sequence[Entry | None],
        layout: Layout,
        root: Root,
        min_cell: int,
    ) -> None:
        self._min_cell = min_cell
        self._memory, self._entries, self._layout, self._root = memory, entries, layout, root
        within, self._mixer = basis(root.matrix)
        self._columns = within.T @ root.matrix
        self._bases: dict[bytes, Array] = {}
        self._share = np.zeros((within.shape[1],) * 2)  # this silo's part of the identity matrix
        patients, rows = [np.zeros(0, np.int64)], [self._share[:0]]
        for own, block in self._blocks():
            self._share += block.T @ block
            high = squares(block) >= LIMIT - _SLACK
            patients.append(own[high])
            rows.append(block[high])
        self._patients, self._rows = np.concatenate(patients), np.concatenate(rows)
        self._used = layout.of(SUMMED)

    def _blocks(self) -> Iterator[tuple[Array, Array]]:
        whitener = self._mixer / self._root.lengths[:, None]
        for patients, block in protected(self._memory, self._entries):
            yield patients, block @ whitener

    def _basis(self, columns: Array) -> Array:
        if (key := columns.tobytes()) not in self._bases:
            self._bases[key] = basis(self._columns[:, columns])[0]
        return self._bases[key]

    def _high(self, columns: Array, before: Array, limit: float) -> Array:
        """Who reaches the limit or, if they were past it `before`, gets halfway on to 1."""
        if not len(self._rows) or self._basis(columns).shape == self._basis(before).shape:
            return np.zeros(len(self._rows), bool)
        now, then = (squares(self._rows @ self._basis(some)) for some in (columns, before))
        return np.asarray(now >= np.where(then < limit - _SLACK, limit, (1 + then) / 2) - _SLACK)

    def _singled_out(self, columns: Array, before: Array) -> Array:
        terms = self._layout.of(TERMS)
        high = self._high(columns & terms, before & terms, LIMIT)
        return np.asarray(high | self._high(columns, before, OUTCOME_LIMIT))

    def _own_directions(self, columns: Array) -> Array:
        """A basis of the combinations that are zero in every other silo."""
        within = self._basis(columns)
        values, vectors = np.linalg.eigh(within.T @ self._share @ within)
        return np.asarray(within @ vectors[:, values > 1 - _SLACK])

    def _isolated(self, columns: Array, before: Array) -> tuple[Array, Array]:
        """The patients whom new combinations add to those that are this silo's alone, and their
        rows' sum, if all of those are now most of one of its cohorts."""
        nobody = self._patients[:0], self._rows[:0]
        now = self._own_directions(columns)
        if not now.size or (then := self._own_directions(before)).shape == now.shape:
            return nobody
        alone, added, total = [], [], np.zeros((1, len(now)))
        for own, block in self._blocks():
            alone.append(own[(leverage := squares(block @ now)) > _ANY])
            added.append(own[new := leverage - squares(block @ then) > _ANY])
            total += block[new].sum(axis=0)
        memory = self._memory
        rows = np.isin(memory.patients, np.concatenate(alone))
        used = (e for e, is_used in zip(self._entries, self._used, strict=True) if e and is_used)
        for cohort in (
            memory.cohorts[place] for place in {e.cohort for e in used if e.vector is None}
        ):
            if 2 * (cohort & rows[: len(cohort)]).sum() > cohort.sum():
                return np.concatenate(added), total
        return nobody

    def _nearly_isolated(self, columns: Array, before: Array) -> Iterator[tuple[Array, Array]]:
        """Its part of each cohort that levels and cohorts now give but for a few patients."""
        levels = self._layout.of([Role.LEVEL])
        bases = [self._basis(some & levels) for some in (columns, before)]
        for place in np.flatnonzero(columns & levels).tolist():
            if (entry := self._entries[place]) and entry.vector is None:
                own = self._share @ self._columns[:, place]  # its part, projected on all columns
                whole, (now, then) = (
                    own @ self._columns[:, place],
                    (squares((own @ b)[None])[0] for b in bases),
                )
                if now > _NEARLY * whole > _ANY:
                    patients = self._patients_of(entry.cohort)
                    needed = whole / (1 + (self._min_cell - _SLACK) / len(patients))
                    if then <= max(needed, _NEARLY * whole) and now > needed:
                        yield patients, own[None]

    def _patients_of(self, cohort: int) -> Array:
        rows = self._memory.cohorts[cohort]
        return np.unique(self._memory.patients[: len(rows)][rows])

    @cached_property
    def _within(self) -> Array:
        """Who stands out among their own silo's patients, in a model that compares only those."""
        each = [self._high(own, own & False, LIMIT) for own in self._layout.within()]
        return np.asarray(np.any([np.zeros(len(self._rows), bool), *each], axis=0))

    @cached_property
    def patients(self) -> tuple[Array, Array]:
        """Those who are singled out, and their rows."""
        high = self._singled_out(self._used, self._used & ~self._layout.new)
        high = high | self._within
        return self._patients[high], self._rows[high]

    @cached_property
    def silo(self) -> tuple[Array, Array]:
        tests = [(self._used, self._used & ~self._layout.new)]
        found = [
            self._isolated(*test)
            for test in tests + [(o, o & False) for o in self._layout.within()]
        ]
        found += self._nearly_isolated(*tests[0])
        return max(found, key=lambda isolated: len(isolated[0]))

    def flow_tells(self) -> bool:
        """Whether this study's counts of rows that it does not use single anyone out."""
        everything = self._used | self._layout.of([Role.FLOW])
        before = self._used | (everything & ~self._layout.new)
        if (before == everything).all():
            return False
        high = self._high(everything, before, LIMIT) & ~self._high(before, before & False, LIMIT)
        return bool(high.any() or len(self._isolated(everything, before)[0]))

    def exposed_again(self) -> bool:
        """Whether a patient whom a waiver has singled out is so anew, since the latest waiver."""
        layout, memory = self._layout, self._memory
        if not len(memory.exposed):
            return False
        since = max((i for i, release in enumerate(layout.releases) if release.waived), default=0)
        recent = self._used & (layout.owners >= since)
        rows = [block[np.isin(own, memory.exposed)] for own, block in memory.blocks(self._entries)]
        own = np.concatenate(rows) / self._root.lengths
        stacked = np.concatenate([own, self._root.matrix])
        # A column that repeats an earlier one, even from before the waiver, tells nothing new.
        recent &= ~layout.new | outside(stacked, stacked[:, self._used & ~layout.new])
        if not (recent & layout.new).any():
            return False
        leverage = squares(basis(stacked[:, recent])[0][: len(own)])
        return bool((leverage >= OUTCOME_LIMIT - _SLACK).any())

    def cause(self) -> int:
        """The release that has most part in singling them out: this one, if it does so alone."""
        layout, new = self._layout, self._used & self._layout.new
        rows = np.concatenate([self.patients[1], self.silo[1]])
        if len(layout.releases) == 1 or (self._singled_out(new, new & False) | self._within).any():
            return len(layout.releases) - 1
        weights = squares(self._mixer @ rows.T) * (self._used & ~layout.new)
        shares = np.bincount(layout.owners, weights, len(layout.releases))[:-1]
        return int(np.flatnonzero(shares >= shares.max() * (1 - _SLACK))[-1])


def protected(memory: Memory, entries: Sequence[Entry | None]) -> Iterator[tuple[Array, Array]]:
    """The blocks of Z less the patients whom a waiver has exposed, who are no cover for others."""
    for patients, block in memory.blocks(entries):
        block[np.isin(patients, memory.exposed)] = 0
        yield patients, block
