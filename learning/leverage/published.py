"""What anyone may know of a release: whose it was, and what kinds of column it summed."""

from collections.abc import Iterable
from enum import IntEnum

from pydantic import BaseModel, ConfigDict


class Role(IntEnum):
    LEVEL = 0  # a term that is 0 or 1, or a cohort
    NUMBER = 1  # any other term
    EVENT = 2  # an outcome that is 0 or 1, or whether a value was imputed
    TARGET = 3  # any other outcome, or a number that is only described
    FLOW = 4  # rows that are counted, and not used
    WITHIN = 5  # a term less its silo's mean; never remembered
    DRAWN = 6  # a level's rows in which a feature is imputed by random draws


class Published(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    run: str
    study: str
    silos: tuple[str, ...]
    roles: tuple[Role, ...] = ()  # of its columns
    waived: bool
    scored: bool = False  # whether it scored a model on held-out rows
    # For each column of times whose grid it settled or added to, its own.
    grids: tuple[tuple[str, tuple[float, ...]], ...] = ()

    def with_columns(self, places: Iterable[int]) -> "Published":
        return self.model_copy(update={"roles": tuple(self.roles[i] for i in places)})
