"""Predicting for raw rows, typed by the same code as a silo's."""

from dataclasses import replace

import polars as pl

from ..core.errors import DataError
from ..core.images import Folder
from .cells.columns import ROW, UNIT, Column
from .cells.faults import find_column, own_errors
from .cells.reader import Cells, Notation, complete
from .model import Model


def _features(model: Model) -> list[Column]:
    return [replace(c, fit_within=None) for c in model.method.columns() if c.predicts]


def inputs(model: Model) -> list[Column]:
    """The raw columns that it needs, each once. One that is read in two ways is not a number."""
    found: dict[str, Column] = {}
    for column in model.derivation.sources(_features(model)):
        if found.setdefault(column.name, column).kind == "number":
            found[column.name] = column
    return list(found.values())


def predict(model: Model, raw: pl.DataFrame, files: Folder | None = None) -> pl.DataFrame:
    """One row for each of `raw`, in order; null where a required feature is missing.

    An image is its file's contents, or a path in `files`. A served model answers strangers, so by
    default it reads only the folder that COSILO_FILES names, if any.
    """
    found = {}
    for column in inputs(model):
        position = find_column(column.name, raw.columns, "The input")
        if position is not None:
            cells = raw.to_series(position)
            is_content = column.image and cells.dtype == pl.Binary
            found[column.name] = cells.bin.encode("base64") if is_content else cells
        elif not column.may_be_absent:
            raise DataError(
                f"The input has no column {column.name!r}, which the model needs. Add it."
            )
    numeric = [column.name for column in inputs(model) if column.kind == "number"]
    notation = Notation(files=replace(files or Folder.of_environment(), inline=True))
    return predict_cells(model, Cells(found, raw.height, numeric, notation))


def predict_cells(model: Model, cells: Cells) -> pl.DataFrame:
    columns = _features(model)
    with own_errors():
        cells, _ = model.derivation.applied(cells)
        typed = [values for c in columns for values in cells.holding(c.name).typed([c])]
    scored = complete(columns, typed, cells.all_rows())
    rows = pl.int_range(cells.height, eager=True)
    frame = pl.DataFrame([*typed, rows.alias(ROW), rows.alias(UNIT)])
    if scored.all():
        return model.method.predict(model.arrays, frame)
    predictions = model.method.predict(model.arrays, frame.filter(scored))
    at = pl.select(pl.when(scored).then(scored.cum_sum().cast(pl.Int64) - 1)).to_series()
    return predictions.select(pl.all().gather(at))
