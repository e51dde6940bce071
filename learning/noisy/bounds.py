"""The study's public limits on numeric columns."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ...core.errors import CosiloError
from ...core.settings import suggestion
from ..cells.columns import Column, exactly
from ..method import Array, Method


class Bounds:
    def __init__(self, method: Method) -> None:
        privacy = method.analysis.privacy
        assert privacy is not None
        if privacy.protect != "patient":
            kind = method.options.kind
            raise CosiloError(f'Kind {kind!r} protects each patient; remove protect = "silo".')
        self.columns = method.columns()
        numbers = [column.name for column in self.columns if column.kind == "number"]
        if missing := [name for name in numbers if name not in privacy.bounds]:
            spare = privacy.bounds.keys() - {column.name for column in self.columns}
            hint = suggestion(missing[0], spare)
            raise CosiloError(
                f"[privacy] has no bounds for {', '.join(map(repr, missing[:20]))}"
                f"{f' ({hint})' if hint.endswith('?') else ''}. Give each numeric column its "
                "lower and upper limit, such as bounds = { age = [0, 110] }, from what is known "
                "without looking at the rows."
            )
        self.limits = {name: privacy.bounds[name] for name in numbers}

    def applied(self, frame: pl.DataFrame, only: Sequence[Column] | None = None) -> pl.DataFrame:
        names = [
            column.name
            for column in (self.columns if only is None else only)
            if column.name in self.limits
        ]
        return frame.with_columns(exactly(name).clip(*self.limits[name]) for name in names)

    def made_up(self, size: int = 2048) -> pl.DataFrame:
        """Rows that span every column's range, from which the range of any term can be read."""
        rng, series = np.random.default_rng(0), []
        for column in self.columns:
            values: Array
            if column.kind == "number":
                values = np.linspace(*self.limits[column.name], size)
            elif column.kind == "level":
                values = (np.arange(size) % len(column.levels)).astype(np.int32)
            else:
                values = np.arange(size) % 2.0
            cells = pl.Series(column.name, rng.permutation(values))
            series.append(cells if column.required else cells.scatter(0, None))
        return pl.DataFrame(series)
