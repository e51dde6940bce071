"""The flow of rows from the silos' tables to a result, as in a CONSORT or STROBE diagram."""

from dataclasses import dataclass, replace

import numpy as np

from ...core.results import FLOW, SUPPRESSED, Table
from ..cells.columns import Column
from ..method import Array, Method, Outcome, Rows
from ..method.rows import INCOMPLETE
from ..method.rules import Counts
from .suppression import cover

_HELD_OUT, _DROPPED = "Held out", "Removed for a missing value"


@dataclass(frozen=True)
class Lines:
    """Rows by their fate. A count that must not be shown is None."""

    held_out: int | None
    filtered: dict[str, int | None]
    dropped: int | None
    used: dict[str, int | None]  # all of them, and then some among them
    why_dropped: str = _DROPPED
    imputed: tuple[str, ...] = ()  # the features that some rows lack

    @property
    def unused(self) -> list[int | None]:
        """The counts of the rows that were not used, in the order of `Rows.unused`."""
        return [self.held_out, *self.filtered.values(), self.dropped]

    def without_unused(self) -> "Lines":
        return replace(self, held_out=None, filtered=dict.fromkeys(self.filtered), dropped=None)

    def stated(self, counts: Counts, singled_out: bool = False) -> Counts:
        """The counts with the table `flow`. Its first line is a sum, hidden if any part is."""
        parts = {"Left out, so that no result singles them out": None} if singled_out else {}
        lines = parts | self.filtered | ({_HELD_OUT: self.held_out} if counts.holds_test else {})
        lines |= {self.why_dropped: self.dropped}
        whole = None if None in lines.values() else sum(filter(None, lines.values())) + counts.rows
        table: Table = [
            {"stage": stage, "rows": SUPPRESSED if count is None else count}
            for stage, count in ({"In the tables": whole} | lines | self.used).items()
        ]
        return replace(counts, dropped=self.dropped, account=Outcome(tables={FLOW: table}))


class Flow:
    def __init__(self, method: Method, columns: list[Column], suppresses: bool) -> None:
        self._suppresses = suppresses  # whether the method hides a small count of dropped rows
        self._method, features = method, method.analysis.features
        self._filters = list(method.analysis.where)
        self._imputed = [
            column.name
            for column in columns
            if not column.required and column.name in features
            if (features[column.name].missing or method.default_missing) == "impute"
        ]
        late = (f", or for {c.name} at or before {c.after}" for c in columns if c.after)
        self._why_dropped = _DROPPED + "".join(late)
        self._events = [c for c in columns if c.outcome and c.kind in ("binary", "level")]

    def tally(self, rows: Rows) -> Array:
        imputed = [rows.train[name].null_count() for name in self._imputed]
        removed = [rows.filtered.get(name, 0) for name in self._filters]
        return np.array([rows.held_out * rows.tested, *removed, *imputed], np.int64)

    def biting(self, rows: Rows) -> list[bool]:
        return [name in rows.biting for name in (*self._filters, INCOMPLETE)]

    def _filtered(self, counts: list[int | None], biting: Array) -> dict[str, int | None]:
        """The filters' lines. That one took none of the rows left can tell of a patient too."""
        counted = zip(counts, biting * self._method.agreed.checks, strict=True)
        hidden = cover(
            np.array([n is None or (n == 0 and bool(bites)) for n, bites in counted], bool)
        )
        return {
            f"Removed by the filter on {name}": None if hide else count
            for name, count, hide in zip(self._filters, counts, hidden, strict=True)
        }

    def lines(
        self, counts: Counts, tally: Array, cleared: Array, biting: Array, left_out: set[str]
    ) -> Lines:
        small = (agreed := self._method.agreed).small
        held_out, *rest = (
            count if is_cleared and not small(count) else None
            for count, is_cleared in zip(tally.tolist(), cleared, strict=True)
        )
        filtered = self._filtered([rest.pop(0) for _ in self._filters], biting[:-1])
        dropped = None if self._suppresses and small(counts.dropped or 0) else counts.dropped
        # Otherwise a filter would ask whether one of a few incomplete patients passes it.
        if filtered and biting[-1] and agreed.small(counts.dropped or 1):
            dropped = None
            filtered |= {[*filtered][-1]: None} if None not in filtered.values() else {}
        used: dict[str, int | None] = {"Used": counts.rows}
        for column in self._events:
            for value in column.levels or (1,):
                if count := counts.cells[column.name, value]:
                    what = "class" if column.levels else "event"
                    # The events would give away a few censored patients.
                    tells = not column.levels and (column.name, 0) not in counts.cells
                    used[f"Used, with the {what} {column.name} = {column.positive or value}"] = (
                        None if tells else count
                    )
        each = zip(self._imputed, rest, strict=True)
        imputed = {name: count for name, count in each if count != 0 and name not in left_out}
        used |= {f"Used, with {name} imputed": count for name, count in imputed.items()}
        held_out = held_out if counts.test_allowed else None
        return Lines(held_out, filtered, dropped, used, self._why_dropped, tuple(imputed))
