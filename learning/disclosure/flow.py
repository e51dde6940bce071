"""The flow of rows from the silos' tables to a result, as in a CONSORT or STROBE diagram."""

import numpy as np

from ..cells.columns import Column
from ..method import Array, Method, Rows
from ..method.outcome import SUPPRESSED, Table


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
        self._events = [c for c in columns if c.outcome and c.kind in ("binary", "level")]

    def tally(self, rows: Rows) -> Array:
        imputed = [rows.train[name].null_count() for name in self._imputed]
        removed = [rows.filtered.get(name, 0) for name in self._filters]
        return np.array([rows.held_out * rows.tested, *removed, *imputed], np.int64)

    def table(self, tally: Array, cleared: Array, tested: bool, left_out: set[str]) -> Table:
        """The first line is the sum of the next ones, and so is hidden if any of them is."""
        counts, small = self._method.counts, self._method.agreed.small
        held_out, *rest = (
            count if is_cleared and not small(count) else None
            for count, is_cleared in zip(tally.tolist(), cleared, strict=True)
        )
        lines = {f"Removed by the filter on {name}": rest.pop(0) for name in self._filters}
        if counts.holds_test:
            lines["Held out"] = held_out if tested else None
        hidden = self._suppresses and small(counts.dropped)
        lines["Removed for a missing value"] = None if hidden else counts.dropped
        lines["Used"] = counts.rows
        whole = None if None in lines.values() else sum(filter(None, lines.values()))
        for column in self._events:
            for value in column.levels or (1,):
                if count := counts.cells[column.name, value]:
                    what = "class" if column.levels else "event"
                    lines[f"Used, with the {what} {column.name} = {column.positive or value}"] = (
                        count
                    )
        for name, imputed in zip(self._imputed, rest, strict=True):
            if imputed != 0 and name not in left_out:
                lines[f"Used, with {name} imputed"] = imputed
        return [
            {"stage": stage, "rows": SUPPRESSED if count is None else count}
            for stage, count in ({"In the tables": whole} | lines).items()
        ]
