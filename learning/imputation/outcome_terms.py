"""How a model's outcome, and its other columns that are no features, help to impute a feature.

For times to an event they are the event and the Nelson-Aalen hazard: White and Royston, "Imputing
missing covariate values for the Cox model" (Statistics in Medicine, 2009).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from ..cells.columns import Column, evaluated, exactly
from ..features.follow_up import FollowUpOptions
from ..method import Array, Options


class OutcomeTerm(NamedTuple):
    values: Callable[[pl.DataFrame], Array]
    is_level: bool
    is_outcome: bool  # unlike a stratum, an offset or a weight


def nelson_aalen(entry: Array, time: Array, event: Array) -> Array:
    """The cumulative hazard over each row's time at risk."""
    times, events = np.unique(time[event], return_counts=True)
    at_risk = np.sort(entry).searchsorted(times) - np.sort(time).searchsorted(times)
    hazard = np.append(0, np.cumsum(events / np.maximum(at_risk, 1)))
    return np.asarray(
        hazard[times.searchsorted(time, "right")] - hazard[times.searchsorted(entry, "right")]
    )


def _hazard(time: Column, event: pl.Expr, strata: Sequence[str], frame: pl.DataFrame) -> Array:
    """Each row's Nelson-Aalen hazard, within its silo and stratum as a Cox baseline is."""
    ends, events = frame[time.name].to_numpy(), evaluated(event, frame)
    entries = frame[time.after].to_numpy() if time.after else np.full(len(ends), -np.inf)
    codes = frame[list(strata)].to_struct().rank("dense").to_numpy() if strata else ends * 0
    hazard = np.zeros(len(ends))
    for rows in (codes == code for code in np.unique(codes)):
        hazard[rows] = nelson_aalen(entries[rows], ends[rows], events[rows])
    return hazard


def _as_numbers(values: pl.Expr, frame: pl.DataFrame) -> Array:
    return evaluated(values.cast(pl.Float64).fill_null(0), frame)


def outcome_terms(columns: Sequence[Column], options: Options) -> Iterator[OutcomeTerm]:
    """These columns' terms. A count or an exposure has its log too: a rate is their ratio."""
    timed = options if isinstance(options, FollowUpOptions) else None
    strata = [column.name for column in columns if column.levels]
    for column in columns:
        cells, codes = exactly(column.name), len(column.levels) or len(column.competing) + 2
        if column.kind != "number":
            for code in range(1, codes):
                yield OutcomeTerm(partial(_as_numbers, cells == code), True, column.outcome)
        elif timed and column.name == timed.time:
            for code in range(1, len(timed.competing) + 2):
                event = exactly(timed.event) == code
                yield OutcomeTerm(partial(_hazard, column, event, strata), False, True)
        else:
            yield OutcomeTerm(partial(_as_numbers, cells), False, column.outcome)
            if column.minimum == 0 and not timed:
                logs = (cells + (1 if column.outcome else 1e-300)).log()
                yield OutcomeTerm(partial(_as_numbers, logs), False, column.outcome)
