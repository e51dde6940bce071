"""Table 1 with differential privacy for each patient.

All figures of a numeric feature are read from one noisy histogram. A value divides its weight
between the two nearest points of a public grid, which keeps the mean: Wand, "Fast Computation of
Multivariate Kernel Estimators" (JCGS 1994) calls this linear binning.
"""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays
from ...cells.columns import MISSING_LEVEL, Column
from ...method.outcome import Cell, Outcome, Table
from ...method.study import AnalysisSettings
from ...method.sums import Agreement, Phase, Rows
from ...noisy.bounds import Bounds
from ...noisy.patients import finite, row_weights
from ...noisy.predictor import check_settings
from ...noisy.scaling import NoisyCount
from ...noisy.sums import NoisyPhase
from .describe import Describe
from .groups import OVERALL

_COUNT, _LOCATE = 0.03, 0.2  # shares of the cost; the table gets the rest
_SURE = 3.0  # standard deviations of noise, beyond which a cell is taken not to be empty
_COARSE = 13  # points of the grid on which the values are first looked for
_MEASURES = ("mean", "sd", "q1", "median", "q3")


def _binned(frame: pl.DataFrame, name: str, points: Array, groups: Array, size: int) -> Array:
    """Patients at each point, and last those who lack the value, for each of `size` groups."""
    values, weights = frame[name].cast(pl.Float64).to_numpy(), row_weights(frame)
    known, cells = ~np.isnan(values), (len(points) + 1) * size
    places = np.interp(values, points, np.arange(len(points)))
    places = np.where(known, np.clip(finite(places), 0, len(points) - 1), len(points))
    lower, upper = np.floor(places).astype(np.int64), np.ceil(places).astype(np.int64)
    counts = np.bincount(upper * size + groups, weights * (places - lower), cells)
    counts += np.bincount(lower * size + groups, weights * (1 - places + lower), cells)
    return counts.reshape(-1, size)


class Locate(NoisyPhase):
    """Leaves `windows`: for each number, the part of its bounds where nearly all values lie."""

    name = "locate"
    reveals = "a coarse histogram of each numeric feature, with noise"

    def __init__(self, method: "PrivateDescribe", share: float) -> None:
        super().__init__(method, share, 2, "train")
        self.limits = method.bounds.limits

    def begin(self, state: Arrays) -> Arrays:
        return state | {"windows": np.array(list(self.limits.values()))}

    def blocks(self, state: Arrays) -> dict[str, float]:
        return {str(i): 1 for i in range(len(self.limits))}

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        together = np.zeros(rows.train.height, np.int64)
        grids = [np.linspace(start, stop, _COARSE) for start, stop in state["windows"]]
        return {
            str(i): _binned(rows.train, name, grids[i], together, 1)[:-1, 0]
            for i, name in enumerate(self.limits)
        }, local

    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        windows = state["windows"].copy()
        for i, window in enumerate(windows):
            held = np.flatnonzero(sums[str(i)] > _SURE * errors[str(i)])
            # Few patients in the cells that stand out would mean that most hide in the others.
            if len(held) and sums[str(i)][held].sum() > sums[str(i)].sum() / 2:
                ends = np.clip([held[0] - 1, held[-1] + 1], 0, _COARSE - 1)
                window[:] = np.linspace(window[0], window[1], _COARSE)[ends]
        return state | {"windows": windows}


class NoisyTabulate(NoisyPhase):
    """Leaves each block under "_table", by group, and its noise under "_noise"."""

    name = "tabulate"
    reveals = "the patients in each group and level, and each number's histogram, with noise"

    def __init__(self, method: "PrivateDescribe", share: float) -> None:
        super().__init__(method, share, 1, "train")
        self.method = method

    def begin(self, state: Arrays) -> Arrays:
        method, noises = self.method, self.noises(state)
        windows = dict(zip(method.bounds.limits, state.get("windows", ()), strict=True))
        for i, column in enumerate(method.described):
            if column.levels:
                continue
            (low, high), (start, stop) = method.bounds.limits[column.name], windows[column.name]
            signal = (
                state["rows"] / len(method.groups) / noises[str(i)].deviation(self.agreed.silos)
            )
            inner, step = np.linspace(start, stop, int(np.clip(signal**0.5, 9, 401)), retstep=True)
            tail = step * 2.0 ** np.arange(1, 20)
            points = method.analysis.features[column.name].grid or [
                *(start - tail),
                *inner,
                *(stop + tail),
            ]
            state = state | {f"points.{i}": np.unique(np.clip([low, *points, high], low, high))}
        return state

    def blocks(self, state: Arrays) -> dict[str, float]:
        features = enumerate(self.method.described)
        return {"sizes": 2.0} | {str(i): 1 if column.levels else 3 for i, column in features}

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        frame, size = rows.train, len(self.method.groups)
        groups = self.method.groups.codes(frame)
        sums = {"sizes": np.bincount(groups, row_weights(frame), size)}
        for i, column in enumerate(self.method.described):
            points = np.arange(len(column.levels)) if column.levels else state[f"points.{i}"]
            sums[str(i)] = _binned(frame, column.name, points, groups, size)
        return sums, local

    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        noise = {f"_noise.{name}": np.array(error) for name, error in errors.items()}
        return state | noise | {f"_table.{name}": sums[name] for name in errors}


def _measures(points: Array, counts: Array, error: float) -> list[float | None]:
    """The mean, standard deviation and quartiles, if the counts stand out from their noise."""
    held = np.flatnonzero(counts > _SURE * error)
    if not len(held):
        return [None] * len(_MEASURES)
    # Far from the values a cell holds only noise, and would weigh heavily on the deviation.
    if counts[held].sum() > counts.sum() / 2:
        near = np.convolve(counts > _SURE * error, np.ones(3))[1:-1] > 0
        counts = np.where(near, counts, 0)
    if counts.sum() <= _SURE * error:
        return [None] * len(_MEASURES)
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
        check_settings(analysis)
        self.bounds = Bounds(self)

    def phases(self) -> list[Phase]:
        count = NoisyCount(self, _COUNT, lambda state: state)
        if not self.bounds.limits:
            return [count, NoisyTabulate(self, 1 - _COUNT)]
        return [count, Locate(self, _LOCATE), NoisyTabulate(self, 1 - _COUNT - _LOCATE)]

    def _figures(
        self, state: Arrays, i: int, column: Column, members: list[int]
    ) -> Iterator[tuple[str | None, str, Cell]]:
        """One feature's level, statistic and value, for these groups together."""
        table, error = state[f"_table.{i}"], float(state[f"_noise.{i}"])
        levels, counts = column.levels, table[:, members].sum(axis=1)
        size = max(1.0, float(state["_table.sizes"][members].sum()))
        if self.bounds.limits.get(column.name) == (0, 1):
            between = table[1:-2]
            if between.sum() <= _SURE * error * math.sqrt(between.size):
                levels, counts = ("0", "1"), counts[[0, -2, -1]]
        shown = np.clip(counts, 0, size)
        for level, count in zip(levels, shown, strict=False):
            yield level, "count", round(count)
            yield level, "percent", float(100 * count / max(1.0, shown.sum()))
        if not levels:
            yield None, "count", round(size - shown[-1])
            found = _measures(state[f"points.{i}"], counts[:-1], error * math.sqrt(len(members)))
            for statistic, value in zip(_MEASURES, found, strict=True):
                yield None, statistic, value
        yield MISSING_LEVEL, "count", round(shown[-1])

    def outcome(self, state: Arrays) -> Outcome:
        groups, sizes = range(len(self.groups)), state["_table.sizes"]
        places = {OVERALL: list(groups)}
        if len(groups) > 1:
            places |= {self.groups.label([g]): [g] for g in groups}
        counts = {name: max(0, round(sizes[members].sum())) for name, members in places.items()}
        table: Table = [{"feature": None, "level": None, "statistic": "rows", **counts}]
        for i, column in enumerate(self.described):
            figures = [self._figures(state, i, column, members) for members in places.values()]
            for line in zip(*figures, strict=True):
                cells = {name: value for name, (*_, value) in zip(places, line, strict=True)}
                level, statistic, _ = line[0]
                table.append(
                    {"feature": column.name, "level": level, "statistic": statistic, **cells}
                )
        worst = max(
            float(state[f"_noise.{name}"]) for name in ("sizes", *range(len(self.described)))
        )
        note = (
            "Every figure here has noise, and counts a patient once however many rows they have. "
            f"A group's count is off by about {worst:.2g} or less (one standard deviation), so "
            "counts need not add up. Means, deviations and quartiles are read from a noisy "
            "histogram, and are empty where noise swamps it."
        )
        return Outcome(counts[OVERALL], tables={"table_1": table}, notes=[note])
