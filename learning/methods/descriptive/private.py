"""Table 1 with differential privacy for each patient.

All figures of a numeric feature are read from one noisy histogram on a public grid.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from ....core.results import MISSING_LEVEL, SUPPRESSED, Cell, Table
from ...method import Agreement, AnalysisSettings, Array, Arrays, Outcome, Rows, Sum, Sums
from ...noisy.bounds import Bounds
from ...noisy.histogram import STANDS_OUT, linear_binning, thinning_out, too_few
from ...noisy.intervals import COVERS, rounded_up
from ...noisy.patients import row_weights
from ...noisy.scaling import NoisyCount
from ...noisy.sums import Noisy, NoisySum
from .describe import MEASURES, Describe
from .groups import OVERALL

_COUNT, _LOCATE = 0.03, 0.2  # shares of the cost; the table gets the rest
_SURE = 3.0  # standard deviations of noise, beyond which a cell is taken not to be empty
_COARSE = 13  # points of the grid on which the values are first looked for


class Window(NamedTuple):
    start: float
    stop: float
    piled: bool  # whether the values pile up at its start


def _binned(frame: pl.DataFrame, name: str, points: Array, groups: Array, size: int) -> Array:
    values = frame[name].cast(pl.Float64).to_numpy()
    return linear_binning(values, points, row_weights(frame), groups, size)


def _side(distances: Array, counts: Array, error: float) -> Array:
    """The counts on one side of the middle, outwards, with the noise taken out of the far ones.

    Far from the values a cell holds only noise, and would weigh heavily on the mean. But a long
    tail is thin in every cell, so cells are read together, in bands that double in width.
    """
    _, bands = np.unique(np.ceil(np.log2(distances / distances[-1])), return_inverse=True)
    totals, errors = np.bincount(bands, counts), error * np.sqrt(np.bincount(bands))
    seen = [*np.flatnonzero(totals > _SURE * errors), *bands[counts > STANDS_OUT * error]]
    tail = thinning_out(totals, errors, max(seen, default=0))
    shares = distances**-3.0 / np.bincount(bands, distances**-3.0)[bands]
    return np.asarray(
        tail.gains[bands] * counts + shares * (tail.counts - tail.gains * totals)[bands]
    )


def _measures(points: Array, counts: Array, error: float, min_cell: int) -> list[float | None]:
    """The mean, standard deviation and quartiles, if the counts stand out from their noise."""
    held = np.cumsum(np.where(counts > _SURE * error, counts, 0))
    middle, counts = int(np.searchsorted(held, held[-1] / 2)), counts.copy()
    for side in (np.arange(middle + 1, len(points)), np.arange(middle)[::-1]):
        if len(side):
            counts[side] = _side(np.abs(points[side] - points[middle]), counts[side], error)
    if not held[-1] or counts.sum() <= STANDS_OUT * error or too_few(held[-1], error, min_cell):
        return [None] * len(MEASURES)
    shares, gaps = counts / counts.sum(), np.gradient(points)
    mean = float(np.clip(shares @ points, points[0], points[-1]))
    blurred = float(shares @ (points - mean) ** 2)
    variance = max(blurred - float(shares @ gaps**2) / 6, blurred / 2, 0)  # less binning's blur
    edges = np.concatenate([points[:1], (points[1:] + points[:-1]) / 2, points[-1:]])
    below = np.maximum.accumulate(np.concatenate([[0], np.cumsum(shares)]))
    return [mean, math.sqrt(variance), *np.interp([0.25, 0.5, 0.75], below, edges).tolist()]


class PrivateDescribe(Describe):
    has_private_form = True

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        self.bounds = Bounds(self)

    def sums(self) -> list[Sum]:
        numbers = {str(i): 1.0 for i in range(len(self.bounds.limits))}
        features = {str(i): 1.0 if c.levels else 3.0 for i, c in enumerate(self.described)}
        coarse = Sum(self._coarse, "a coarse histogram of each number", name="locate", times=2)
        fine = Sum(self._fine, "each group's patients by level, and histograms", name="tabulate")
        self.count, self.locate = NoisyCount(self, _COUNT), NoisySum(self, _LOCATE, coarse, numbers)
        share = 1 - _COUNT - _LOCATE * bool(numbers)
        self.tabulate = NoisySum(self, share, fine, {"sizes": 2.0} | features)
        return [self.count, self.locate, self.tabulate] if numbers else [self.count, self.tabulate]

    def _coarse(self, shown: Arrays, rows: Rows) -> Arrays:
        together = np.zeros(rows.train.height, np.int64)
        grids = [np.linspace(start, stop, _COARSE) for start, stop in shown["windows"]]
        return {
            str(i): _binned(rows.train, name, grids[i], together, 1)[:-1, 0]
            for i, name in enumerate(self.bounds.limits)
        }

    def _fine(self, points: Arrays, rows: Rows) -> Arrays:
        frame, size, groups = rows.train, len(self.groups), self.groups.codes(rows.train)
        sums = {"sizes": np.bincount(groups, row_weights(frame), size)}
        for i, column in enumerate(self.described):
            at = np.arange(len(column.levels)) if column.levels else points[str(i)]
            sums[str(i)] = _binned(frame, column.name, at, groups, size)
        return sums

    def _windows(self) -> Sums[dict[str, Window]]:
        """For each number, the part of its bounds where nearly all values lie."""
        windows, piled = np.array(list(self.bounds.limits.values())), {}
        for _ in range(self.locate.times if len(windows) else 0):
            sums, errors = yield from self.locate.estimate({"windows": windows.copy()})
            for i, window in enumerate(windows):
                held = np.flatnonzero(sums[str(i)] > _SURE * errors[str(i)])
                piled[i] = bool(sums[str(i)][0] > sums[str(i)].sum() / 3)
                # Few patients in the cells that stand out would mean that most hide in the others.
                if len(held) and sums[str(i)][held].sum() > sums[str(i)].sum() / 2:
                    ends = np.clip([held[0] - 1, held[-1] + 1], 0, _COARSE - 1)
                    window[:] = np.linspace(window[0], window[1], _COARSE)[ends]
        found = [Window(start, stop, piled[i]) for i, (start, stop) in enumerate(windows)]
        return dict(zip(self.bounds.limits, found, strict=True))

    def _points(self, name: str, window: Window, signal: float) -> Array:
        (low, high), (start, stop, piled) = self.bounds.limits[name], window
        inner, step = np.linspace(start, stop, int(np.clip(signal**0.5, 9, 401)), retstep=True)
        tail = step * 2.0 ** np.arange(1, 20)
        # The quartiles of costs and the like all lie within the first step.
        first = start + step * 2.0 ** (np.arange(-12 * piled, 3 * piled) / 2 + 0.25)
        points = self.analysis.features[name].grid or [
            *(start - tail),
            *first,
            *inner,
            *(stop + tail),
        ]
        return np.unique(np.clip([low, *points, high], low, high))

    def _figures(
        self, noisy: Noisy, points: Arrays, i: int, members: list[int]
    ) -> Iterator[tuple[str | None, str, Cell]]:
        """One feature's level, statistic and value, for these groups together."""
        column, table, error = self.described[i], noisy.sums[str(i)], noisy.errors[str(i)]
        levels, counts = column.levels, table[:, members].sum(axis=1)
        size = max(1.0, float(noisy.sums["sizes"][members].sum()))
        if self.bounds.limits.get(column.name) == (0, 1):
            between = table[1:-2]
            if between.sum() <= _SURE * error * math.sqrt(between.size):
                levels, counts = ("0", "1"), counts[[0, -2, -1]]
        shown = np.clip(counts, 0, size)
        hidden, error = self._is_hidden(noisy, members), error * math.sqrt(len(members))

        def cell(count: float, figure: Cell) -> Cell:
            return SUPPRESSED if hidden or self.agreed.small(round(count)) else figure

        for level, count in zip(levels, shown, strict=False):
            yield level, "count", cell(count, round(count))
            yield level, "percent", cell(count, float(100 * count / max(1.0, shown.sum())))
        if not levels:
            yield None, "count", cell(size - shown[-1], round(size - shown[-1]))
            found = _measures(points[str(i)], counts[:-1], error, self.agreed.min_cell)
            for statistic, value in zip(MEASURES, found, strict=True):
                yield None, statistic, None if value is None else cell(size - shown[-1], value)
        yield MISSING_LEVEL, "count", cell(shown[-1], round(shown[-1]))

    def _is_hidden(self, noisy: Noisy, members: list[int]) -> bool:
        size, error = noisy.sums["sizes"][members].sum(), noisy.errors["sizes"]
        return bool(too_few(size, error * math.sqrt(len(members)), self.agreed.min_cell))

    def run(self) -> Sums[Outcome]:
        each = (yield from self.count.run()).divisor / len(self.groups)
        windows, noises, points = (yield from self._windows()), self.tabulate.noises({}), {}
        for i, column in enumerate(self.described):
            if not column.levels:
                signal = each / noises[str(i)].deviation(self.agreed.silos)
                points[str(i)] = self._points(column.name, windows[column.name], signal)
        noisy = yield from self.tabulate.estimate(points)
        groups, sizes = range(len(self.groups)), noisy.sums["sizes"]
        places = {OVERALL: list(groups)}
        if len(groups) > 1:
            places |= {self.groups.label([g]): [g] for g in groups}
        counts = {name: max(0, round(sizes[members].sum())) for name, members in places.items()}
        hidden = {name: SUPPRESSED for name in places if self._is_hidden(noisy, places[name])}
        table: Table = [{"feature": None, "level": None, "statistic": "rows", **counts, **hidden}]
        for i, column in enumerate(self.described):
            figures = [self._figures(noisy, points, i, members) for members in places.values()]
            for line in zip(*figures, strict=True):
                cells = {name: value for name, (*_, value) in zip(places, line, strict=True)}
                level, statistic, _ = line[0]
                table.append(
                    {"feature": column.name, "level": level, "statistic": statistic, **cells}
                )
        worst = max(noisy.errors.values())
        note = (
            "Every figure here has noise, and counts a patient once however many rows they have. "
            f"A group's count is off by at most {rounded_up(COVERS * worst)}, 19 times in 20, so "
            "counts need not add up. Means, deviations and quartiles are read from a noisy "
            "histogram, and are empty where noise swamps it. A count under min_cell is "
            "suppressed, and so is a group that noise cannot tell from one or two patients."
        )
        return Outcome(counts[OVERALL], tables={"table_1": table}, notes=[note])
