"""Running methods without servers."""

import tomllib

import numpy as np
import polars as pl

from cosilo.learning.cells.columns import ROW, UNIT
from cosilo.learning.driver import fit_here
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.study import Study
from cosilo.learning.method.sums import Agreement, Rows


def method_of(toml, silos=3, **terms):
    """The method of a study, given without its name and table."""
    study = Study.model_validate({"name": "test", "table": "t"} | tomllib.loads(toml))
    (analysis,) = study.parts().values()
    return method_for(analysis, Agreement(**{"silos": silos, "quorum": silos} | terms))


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
    """The method, its final state and its outcome."""
    method = method_of(toml, len(frames), **terms)
    state, _ = fit_here(method, rows_of(method, frames, tests, unit))
    return method, state, method.outcome(state)
