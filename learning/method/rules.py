"""What a method declares for the disclosure checks, and what the checks tell it.

Every level and outcome class of a method's columns is checked without being declared. A rule is
for what the columns alone do not show.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from ...core.arrays import Array, Arrays
from ...core.errors import CosiloError
from ..cells.columns import Column, exactly
from .agreement import Agreement
from .outcome import Outcome
from .rows import Rows

MOST_TIMES = 2000


@dataclass(frozen=True)
class Group:
    """Rows that a sum is taken over. There must be none, or those of `min_cell` patients."""

    label: str
    rows: pl.Expr


@dataclass(frozen=True)
class Pooled:
    """Rows that get a result of their own. No silo may hold any, or at least `min_silos` must."""

    label: str
    rows: pl.Expr


@dataclass(frozen=True)
class Terms:
    """Columns that enter a linear predictor. No term or product may single out a few rows."""

    columns: Sequence[Column]
    interactions: Sequence[Sequence[Column]]
    within: bool = False  # whether each silo has an intercept of its own
    # What weighs each row besides its terms, such as an exposure.
    weights: Callable[[pl.DataFrame], Array] | None = None


@dataclass(frozen=True)
class Informative:
    """Only some rows add anything to a sum, and a silo without them is no cover for the others."""

    what: str
    remedy: str
    among: Callable[[pl.DataFrame, Rows], pl.DataFrame]
    drops: bool = False  # whether the other rows count as dropped


@dataclass(frozen=True)
class LeftOutIfRare:
    """Features whose rare values are not refused: a level is merged, or the column left out."""

    columns: Sequence[Column]


@dataclass(frozen=True)
class Suppressed:
    """The method's columns are cleared cell by cell in later sums, which hide the small ones."""


@dataclass(frozen=True)
class Tabulated:
    """Columns that are counted and measured in groups, as far as a `Crosstab` of them allows."""

    columns: Sequence[Column]
    codes: Callable[[pl.DataFrame], Array]  # each row's group
    groups: int


@dataclass(frozen=True)
class Reported:
    """The times of a column at which a curve is asked for. `Counts.times` go before them."""

    column: str
    times: tuple[float, ...]
    accumulates: bool = False  # whether every earlier study's go before them, or only the first's


@dataclass(frozen=True)
class Censored:
    """A column of events whose zeros may be few, since no result counts them or sums over them."""

    column: str


@dataclass(frozen=True)
class OwnSummands:
    """Outcomes are summed only with columns that the method works out, and not with its features.

    Those may depend on what is `found` from the total of a `census`, which holds no outcome.
    """

    census: Callable[[pl.DataFrame], Array]
    found: Callable[[Array], Arrays]
    # Each column's name, its `Role` in the leverage test, and its values; the outcomes too.
    columns: Callable[[Arrays, pl.DataFrame], Iterable[tuple[str, int, Array]]]
    # Likewise, any that are added up in those, and so could be told apart in a sum's digits.
    terms: Callable[[pl.DataFrame], Iterable[tuple[str, int, Array]]]


Cleared = LeftOutIfRare | Suppressed | Censored  # ways to go on beside a small cell
Rule = Reported | Group | Pooled | Terms | Informative | Tabulated | OwnSummands | Cleared


@dataclass(frozen=True)
class Counts:
    """What the opening counts found, over all silos."""

    rows: int = 0
    dropped: int | None = 0  # None if it must not be shown
    # By column, the training rows of each level (text) and of the values 0 and 1 (integers).
    # Rare ones that were merged or left out are not among them.
    cells: Mapping[tuple[str, str | int], int] = field(default_factory=dict)
    usable: Array = field(default_factory=lambda: np.zeros(0, bool))  # of `LeftOutIfRare` columns
    # For each rare level of those: its column's place, its code (-1 for missing), and the new code.
    merged: Array = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    clustered: bool = False  # whether any patient has several training rows
    silos_without_test: int = 0
    holds_test: bool = True  # whether any silo holds rows out
    test_allowed: bool = True
    # The held-out patients, if a level has only a few of them or the study derives a feature.
    thin_test: int = 0
    waived: bool | None = None  # whether the study sets the leverage test aside, if there is one
    other_models: bool = False  # whether this study or an earlier one may score another on them
    times: Sequence[float] | None = None  # those of the table's first curve, if that is known
    releases: str = "[]"  # for a curve, as JSON: those that its steps must be tested against
    knots: Mapping[str, Sequence[float]] = field(default_factory=dict)  # placed at quantiles
    silos: int = 0  # that were counted
    account: Outcome = field(default_factory=Outcome)  # the flow of rows, and notes on it

    def two_valued(self, names: Iterable[str]) -> Array:
        """For each of these columns, whether it was counted as having only the values 0 and 1."""
        return np.array([(name, 0) in self.cells for name in names], bool)

    def require_two_values(self, name: str) -> None:
        """Refuses a number that is to part the rows into groups, unless it is only 0 or 1."""
        if (name, 0) not in self.cells:
            raise CosiloError(
                f"{name!r} has values besides 0 and 1, so it cannot be a treatment or "
                "make subgroups. List its levels in [features], or cut it into bands."
            )

    def has_test(self, agreed: Agreement, sample: float | None = None) -> bool:
        """Whether every sum that may be unmasked has enough silos with held-out rows."""
        holders = agreed.fewest(sample) - self.silos_without_test
        return self.test_allowed and holders >= agreed.min_silos


def coarsened(frame: pl.DataFrame, columns: Sequence[Column], state: Arrays) -> pl.DataFrame:
    """The frame with rare levels merged and unusable columns emptied, as `Counts` has found."""
    changed: dict[str, pl.Expr] = {}
    for place, old, new in state.get("merged", ()):
        cells = changed.get(name := columns[place].name, exactly(name))
        changed[name] = cells.replace(None if old < 0 else int(old), int(new))
    for column, usable in zip(columns, state.get("usable", ()), strict=False):
        if not usable:
            changed[column.name] = pl.when(False).then(exactly(column.name))
    return frame.with_columns(changed.values()) if changed else frame
