"""What Table 1 and survival curves share: the groups of `by`."""

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ....core.results import MISSING_LEVEL
from ....core.settings import suggestion
from ...cells.columns import exactly
from ...method import AnalysisSettings, Array

OVERALL = "overall"
MAX_GROUPS = 50


class Groups:
    """The levels of the feature `by`. Without one, all rows are one group."""

    def __init__(self, analysis: AnalysisSettings, by: str | None) -> None:
        self.by, self.levels, self.keeps_missing = by, [OVERALL], False
        if by is None:
            return
        if by not in analysis.features:
            hint = suggestion(by, analysis.features) if analysis.features else "add it there"
            raise CosiloError(f"by: {by!r} is not in [features]; {hint}")
        feature = analysis.features[by]
        if not 0 < len(feature.levels) <= MAX_GROUPS:
            raise CosiloError(
                f"by: {by!r} must list at most {MAX_GROUPS} levels in [features], such as [0, 1]."
            )
        self.keeps_missing = feature.missing == "level"
        self.levels = [*feature.levels, *[MISSING_LEVEL] * self.keeps_missing]

    def __len__(self) -> int:
        return len(self.levels)

    def label(self, members: list[int]) -> str:
        levels = " or ".join(self.levels[i] for i in members)
        return levels if self.by is None else f"{self.by}={levels}"

    def code(self) -> pl.Expr:
        """Each row's group. Only with `by`."""
        assert self.by is not None
        return exactly(self.by).fill_null(len(self) - 1)

    def codes(self, frame: pl.DataFrame) -> Array:
        if self.by is None:
            return np.zeros(frame.height, np.int64)
        return frame.select(self.code()).to_series().to_numpy().astype(np.int64)
