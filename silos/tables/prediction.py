"""A model's predictions for a file, which is read by the same rules as a silo's table."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from ...learning.cells.faults import own_errors
from ...learning.model import Model
from ...learning.predict import inputs, predict_cells
from ..source import Source
from .read import cells_of, read_file
from .request import TableRequest


def predict_file(
    model: Model, file: Path, source: Source | None = None, files: Path | None = None
) -> pl.DataFrame:
    """`source` says how the site writes its tables. Images are in `files`, or beside the file."""
    columns = inputs(model)
    request = TableRequest(
        # Leaving out a footer is right for the table's own file, and loses rows of any other.
        (source or Source(path=str(file))).model_copy(update=_own_layout(source, file)),
        [column.name for column in columns],
        {column.name for column in columns if column.kind == "number"},
        {column.name for column in columns if column.may_be_absent},
        to_predict=True,
    )
    with own_errors():
        raw = read_file(file, request)
        found = replace(raw, files=raw.files or (files or file.parent).resolve())
        cells = cells_of(found, request, request.numbers)
    predicted = predict_cells(model, cells)
    # A folder's files have no order that its user knows.
    return pl.DataFrame(raw.columns).hstack(predicted) if raw.files else predicted


def _own_layout(source: Source | None, file: Path) -> dict[str, None]:
    paths = (source.path, source.test_path) if source else ()
    if file.name in {Path(path).name for path in paths if path}:
        return {}
    return {"header_row": None} | ({"footer_rows": None} if source and source.footer_rows else {})
