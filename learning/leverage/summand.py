"""One column of Z."""

from typing import NamedTuple

import numpy as np

from ..method import Array
from .published import Role

COUNTS = Role.LEVEL, Role.EVENT


class Summand(NamedTuple):
    name: str  # of the values, which other cohorts may share
    role: Role
    cohort: Array  # rows of the table
    values: Array | None = None  # in those rows; by default 1

    def times(self, other: "Summand") -> "Summand":
        """Their product, in one cohort. It is held to the limit of an outcome."""
        role = Role.EVENT if self.role in COUNTS and other.role in COUNTS else Role.TARGET
        both = np.asarray(self.values) * np.asarray(other.values)
        return Summand(f"{self.name}:{other.name}", role, self.cohort, both)
