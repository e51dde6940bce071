"""Running methods without servers."""

import tomllib
from typing import NamedTuple

import numpy as np
import polars as pl

from cosilo.core.arrays import NO_ARRAYS
from cosilo.learning.cells.columns import ROW, UNIT
from cosilo.learning.driver import Driver, fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.rows import Rows
from cosilo.learning.method.study import Study
from cosilo.learning.method.sums import Sum, Total, broadcast
from cosilo.learning.procedure import Procedure


def method_of(toml, silos=3, **terms):
    """The method of a study, given without its name and table."""
    study = Study.model_validate({"name": "test", "table": "t"} | tomllib.loads(toml))
    (analysis,) = study.parts().values()
    agreed = Agreement(**{"silos": silos, "quorum": silos} | terms)
    Procedure(method_for(analysis, agreed))  # as reading the study's file does
    return method_for(analysis, agreed)


def typed(method, frame, unit=None, first=0):
    """A clean frame as a silo would hand it to the method."""
    frame = pl.DataFrame(frame)
    columns = []
    for column in method.columns():
        cells = frame[column.name]
        if column.kind == "level":
            codes = {level: code for code, level in enumerate(column.levels)}
            cells = cells.cast(pl.String).replace_strict(codes, return_dtype=pl.Int32)
        elif column.kind != "text":
            cells = cells.cast(pl.Float64).fill_nan(None)
        columns.append(cells)
    positions = first + np.arange(frame.height)
    units = positions if unit is None else (frame[unit].hash() // 2).cast(pl.Int64)
    required = [column.name for column in method.columns() if column.required]
    made = pl.DataFrame([*columns, pl.Series(ROW, positions), pl.Series(UNIT, units)])
    return made.drop_nulls(required)


def rows_of(method, frames, tests=None, unit=None):
    silos = []
    for i, frame in enumerate(frames):
        train = typed(method, frame, unit)
        test = typed(method, tests[i], unit, len(pl.DataFrame(frame))) if tests else train.clear()
        silos.append(Rows(f"silo{i}", train, test, len(pl.DataFrame(frame)) - train.height))
    return silos


def fit(toml, frames, tests=None, unit=None, **terms):
    """The method, its fit and its outcome."""
    method = method_of(toml, len(frames), **terms)
    result, _ = fit_here(method, rows_of(method, frames, tests, unit))
    return method, result, result.outcome


class Made(NamedTuple):
    """One sum as it was made."""

    sum: Sum
    step: int
    tested: bool
    state: dict
    given: list  # by silo
    total: dict
    phase: int

    def rows(self, rows):
        return rows.in_sum(self.step, self.tested, {})

    def again(self, rows):
        return self.sum.contribute(broadcast(self.state), self.rows(rows))


def sums_of(method, silos, start=NO_ARRAYS):
    """Each sum of a run over all the silos, whose arrays nobody may write to. Returns the fit."""
    driver, kept = Driver(Procedure(method), start), [{} for _ in silos]
    while driver.fit is None:
        seen = [
            rows.in_sum(driver.step, driver.tested, own)
            for rows, own in zip(silos, kept, strict=True)
        ]
        for array in (*driver.state.values(), *(a for own in kept for a in own.values())):
            np.asarray(array).flags.writeable = False
        given = [driver.sum.contribute(broadcast(driver.state), rows) for rows in seen]
        total, kept = (
            {name: sum(one[name] for one in given) for name in given[0]},
            [r.local for r in seen],
        )
        yield Made(driver.sum, driver.step, driver.tested, driver.state, given, total, driver.phase)
        driver.advance(Total({name: np.array(array) for name, array in total.items()}, len(silos)))
    return driver.fit


def recorded(method, silos):
    """A run's fit, and all its sums."""
    made, sums = [], sums_of(method, silos)
    while True:
        try:
            made.append(next(sums))
        except StopIteration as stop:
            return stop.value, made
