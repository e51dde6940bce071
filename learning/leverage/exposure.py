"""At a silo: which of its patients the columns of Z single out."""

import numpy as np

from ..method import Array
from . import isolation
from .coordinates import LIMIT, SLACK, Coordinates
from .layout import TERMS
from .published import Role
from .spans import basis, outside, squares

# Outcomes and described numbers are often skewed, and no reader knows them, to use as weights.
OUTCOME_LIMIT = 0.9


class Exposure:
    def __init__(self, z: Coordinates, min_cell: int) -> None:
        self._z, earlier = z, z.summed & ~z.layout.new
        self._none = np.zeros_like(z.summed)
        # Who stands out among their own silo's patients, in a model that compares only those.
        self._within = np.zeros(len(z.rows), bool)
        silos = [
            isolation.wholly(z, z.summed, earlier),
            isolation.nearly(z, z.summed, earlier, min_cell),
        ]
        for own in z.layout.within():
            self._within |= self._high(own, self._none, LIMIT)
            silos.append(isolation.wholly(z, own, self._none))
        told = z.layout.of([Role.FLOW]) & ~z.layout.new  # counts that an earlier `flow` gave
        self._high_rows = self._singled_out(z.summed | told, earlier | told) | self._within
        # Draws follow a patient's other values. Where they could be told apart, none are made.
        drawn = z.layout.of([Role.DRAWN])
        told_apart = self._high(drawn, drawn & ~z.layout.new, OUTCOME_LIMIT)
        is_drawn = self._high(drawn & z.layout.new, self._none, 2 * SLACK)
        self.undrawn: Array = z.suspects[told_apart & is_drawn]
        self._high_rows |= told_apart & ~is_drawn
        self.patients: Array = z.suspects[self._high_rows]
        self.silo = max(filter(None, silos), key=lambda found: len(found.patients), default=None)

    def _high(self, columns: Array, before: Array, limit: float) -> Array:
        """Who reaches the limit or, if they were past it `before`, gets halfway on to 1."""
        z = self._z
        if not len(z.rows) or z.span(columns).shape == z.span(before).shape:
            return np.zeros(len(z.rows), bool)
        now, then = (squares(z.rows @ z.span(some)) for some in (columns, before))
        return np.asarray(now >= np.where(then < limit - SLACK, limit, (1 + then) / 2) - SLACK)

    def _singled_out(self, columns: Array, before: Array) -> Array:
        terms = self._z.layout.of(TERMS)
        high = self._high(columns & terms, before & terms, LIMIT)
        return np.asarray(high | self._high(columns, before, OUTCOME_LIMIT))

    def flow_tells(self) -> bool:
        """Whether this study's counts of rows that it does not use single anyone out."""
        z, flow = self._z, self._z.layout.of([Role.FLOW])
        if not (flow & z.layout.new).any():
            return False
        everything, before = z.summed | flow, z.summed | (flow & ~z.layout.new)
        high = self._high(everything, before, LIMIT) & ~self._high(before, self._none, LIMIT)
        return bool(high.any() or isolation.wholly(z, everything, before))

    def exposed_again(self) -> bool:
        """Whether a patient whom a waiver has singled out is so anew, since the latest waiver."""
        z = self._z
        layout, memory = z.layout, z.memory
        if not len(memory.exposed):
            return False
        since = max((i for i, release in enumerate(layout.releases) if release.waived), default=0)
        recent = z.summed & (layout.owners >= since)
        rows = [block[np.isin(own, memory.exposed)] for own, block in memory.blocks(z.entries)]
        own = np.concatenate(rows) / z.root.lengths
        stacked = np.concatenate([own, z.root.matrix])
        # A column that repeats an earlier one, even from before the waiver, tells nothing new.
        recent &= ~layout.new | outside(stacked, stacked[:, z.summed & ~layout.new])
        if not (recent & layout.new).any():
            return False
        leverage = squares(basis(stacked[:, recent])[0][: len(own)])
        return bool((leverage >= OUTCOME_LIMIT - SLACK).any())

    def cause(self) -> int:
        """The release that has most part in singling them out: this one, if it does so alone."""
        z, layout = self._z, self._z.layout
        alone = self._singled_out(z.summed & layout.new, self._none) | self._within
        if len(layout.releases) == 1 or alone.any():
            return len(layout.releases) - 1
        rows = np.vstack([z.rows[self._high_rows], *([self.silo.total] if self.silo else [])])
        weights = squares(z.mixer @ rows.T) * (z.summed & ~layout.new)
        shares = np.bincount(layout.owners, weights, len(layout.releases))[:-1]
        return int(np.flatnonzero(shares >= shares.max() * (1 - SLACK))[-1])
