"""What a study asks of a table: its features, and the columns that a method reads."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, Self

import polars as pl
from pydantic import BeforeValidator, Field, model_validator

from ...core.arrays import Array
from ...core.errors import CosiloError
from ...core.settings import Settings
from .faults import NOT_BINARY
from .spelling import loose_key

MAX_LEVELS = 1000

# Two columns that every prepared frame of a silo has, both integers.
UNIT = "__unit__"  # the same for all rows of one patient
ROW = "__row__"  # the row's position in its file

EVERY_ROW = pl.repeat(True, pl.len())


def exactly(name: str) -> pl.Expr:
    """The column of this name. `pl.col` alone reads "*" and "^...$" as patterns."""
    is_pattern = name == "*" or (name.startswith("^") and name.endswith("$"))
    return pl.col(f"^{re.escape(name)}$" if is_pattern else name)


def evaluated(expression: pl.Expr, frame: pl.DataFrame) -> Array:
    """The expression's value in each row of the frame."""
    return frame.select(expression).to_series().to_numpy()


def _level_text(level: Any) -> Any:
    if isinstance(level, bool):
        return str(level).lower()
    if isinstance(level, float) and level.is_integer():
        return str(int(level))
    return str(level) if isinstance(level, int | float) else level


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


Level = Annotated[str, BeforeValidator(_level_text)]
OneOrMore = Annotated[tuple[Level, ...], BeforeValidator(_as_list)]
Negative = Annotated[
    OneOrMore,
    Field(
        max_length=MAX_LEVELS,
        exclude_if=operator.not_,  # so that a study without it is the one that was approved
        description="All the values that count as 0. Needed if a silo has more than one.",
    ),
]


class Feature(Settings):
    """One entry of `[features]`: `"number"`, a list of levels, or a table of these keys."""

    type: Literal["number", "text", "image"] = Field(
        "number",
        description="What the column holds, when it has no levels. An image is a path under the "
        "table's `files`.",
    )
    levels: tuple[Level, ...] = Field(
        (), max_length=MAX_LEVELS, description="The categories. The first is the reference."
    )
    merge: dict[str, tuple[Level, ...]] = Field(
        {}, description='Values that count as one level, such as `{ "2+" = [2, 3] }`.'
    )
    missing: Literal["drop", "impute", "level"] | None = Field(
        None,
        description="Drop the row, impute the value, or make missing "
        "a level of its own. The default depends on the kind of model.",
    )
    knots: tuple[float, ...] | int = Field(
        (),
        description="3 to 20 knots of a restricted cubic spline, or a number from 3 to 7 to place "
        "them at quantiles.",
    )
    grid: tuple[float, ...] = Field(
        (), max_length=2000, description="Public cut points, from which quantiles are read."
    )

    @property
    def listed_knots(self) -> tuple[float, ...]:
        return () if isinstance(self.knots, int) else self.knots

    @property
    def knot_count(self) -> int:
        return self.knots if isinstance(self.knots, int) else len(self.knots)

    def column(self, name: str, required: bool = True) -> "Column":
        if self.levels:
            return Column(name, "level", self.levels, self.merge, required=required)
        if self.type == "image":
            return Column(name, "text", required=required, image=True)
        return Column(name, self.type, required=required)

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, given: Any) -> Any:
        if isinstance(given, str):
            if given not in ("number", "text", "image"):
                raise ValueError(
                    f'{given!r} is no type; write "number", "text", "image" or a list of levels'
                )
            return {"type": given}
        if isinstance(given, list | tuple):
            if not given:
                raise ValueError("the list of levels is empty; name each level")
            return {"levels": given}
        if isinstance(given, dict) and given and not given.keys() & cls.model_fields.keys():
            key = next(iter(given))
            raise ValueError(
                f"unknown key {key!r}; choose from: {', '.join(cls.model_fields)}. "
                'A column name with a dot goes in quotes: "ph.ecog" = ...'
            )
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.levels)) < len(self.levels):
            raise ValueError("a level is listed twice; list each once")
        if strangers := self.merge.keys() - set(self.levels):
            raise ValueError(f"merge names {min(strangers)!r}; add it to the levels")
        if self.levels and self.type == "image":
            raise ValueError("an image has no levels; remove them or the type")
        if self.levels and (self.knots or self.grid):
            raise ValueError("knots and grid are for numbers; remove them or the levels")
        if isinstance(self.knots, int) and not 3 <= self.knots <= 7:
            raise ValueError("knots: give a number from 3 to 7, or list the knots")
        if self.knots and not 3 <= self.knot_count <= 20:
            raise ValueError("a spline needs at least three knots, and at most 20")
        for points in (self.listed_knots, self.grid):
            if any(a >= b for a, b in pairwise(points)):
                raise ValueError("knots and grid must be in rising order, without repeats")
        return self


class Condition(Settings):
    """One entry of `[where]`: a list of values to keep, or a table of these keys.

    A row whose cell is missing meets no condition but `none_of`.
    """

    one_of: tuple[Level, ...] | None = Field(None, description="Keep rows with these values.")
    none_of: tuple[Level, ...] = Field((), description="Leave out rows with these values.")
    min: float | None = Field(None, description="Keep rows at or above this.")
    max: float | None = Field(None, description="Keep rows at or below this.")
    above: float | None = Field(None, description="Keep rows strictly above this.")
    below: float | None = Field(None, description="Keep rows strictly below this.")
    known: Literal[True] | None = Field(
        None, exclude_if=operator.not_, description="Keep rows in which this is not missing."
    )

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, given: Any) -> Any:
        if isinstance(given, dict | Condition):
            return given
        return {"one_of": _as_list(given)}

    def value(self) -> str | None:
        """The one value to keep, if that is all that it says."""
        only = self.one_of and self == Condition(one_of=self.one_of[:1])
        return self.one_of[0] if only and self.one_of else None


class Limits(NamedTuple):
    """The numbers that a method can fit. A check in its own code would see only the rows that
    passed the filters, and so tell what they hold."""

    low: float
    high: float
    fault: str  # completes "Column 'x' has", with the remedy
    gap: str | None = None  # likewise, if a missing cell is a fault too


@dataclass(frozen=True)
class Column:
    """A column as a method wants it. Missing cells are null in every kind.

    number  Float64
    binary  Float64, 0 or 1; also read from yes/no, true/false, or `positive` and `negative`
    level   Int32, the position in `levels`
    text    String; of an `image`, the address at which its file was found; if `censored`, a
            number that may follow "<" or ">"
    """

    name: str
    kind: Literal["number", "binary", "level", "text"]
    levels: tuple[str, ...] = ()
    merge: dict[str, tuple[str, ...]] = field(default_factory=dict)
    positive: str | None = None
    negative: tuple[str, ...] = ()  # if none is listed, a table may have one other value
    competing: tuple[str, ...] = ()  # other outcomes of a binary column, read as 2, 3 and so on
    minimum: float | None = None
    after: str | None = None  # a column of earlier times; a row that is not later is dropped
    required: bool = True  # a row that lacks it is dropped, or gets no prediction
    outcome: bool = False  # not needed to predict
    auxiliary: bool = False  # nor is this, which only weighs the rows
    verbatim: bool = False  # text as it was typed: a space at its end, or "NA", means something
    image: bool = False
    censored: bool = False
    not_binary: str = NOT_BINARY  # the fault of a cell that is neither, with its remedy
    may_be_absent: bool = False  # a table without the column reads as all missing
    fit_within: Limits | None = None  # unlike `minimum`, it does not hold for predictions

    def __post_init__(self) -> None:
        if loose_key(self.positive or "1") in map(loose_key, self.negative):
            raise CosiloError(
                f"{self.positive or '1'!r} is both positive and negative. Take it out of negative."
            )
        taken = [*map(loose_key, (self.positive or "1", *self.negative, *self.competing))]
        for cause in (cause for cause in self.competing if taken.count(loose_key(cause)) > 1):
            raise CosiloError(
                f"competing: {cause!r} is positive, negative or listed twice. Give it one meaning."
            )

    @property
    def predicts(self) -> bool:
        return not (self.outcome or self.auxiliary)

    def merged(self, other: "Column | None") -> "Column":
        """The one reading that serves two methods, which both name this column."""
        if other is None or other == self:
            return self
        if self.auxiliary and (self.kind, self.levels) == (other.kind, other.levels):
            return other
        if {self.kind, other.kind} == {"number", "binary"}:  # 0 and 1 are numbers too
            return self if self.kind == "binary" else other
        if replace(self, outcome=other.outcome) == other:
            return replace(self, outcome=True)
        raise CosiloError(f"The method reads {self.name!r} in two ways. Declare it alike in both.")


def binary_outcome(name: str, positive: str | None, negative: tuple[str, ...]) -> Column:
    return Column(name, "binary", positive=positive, negative=negative, outcome=True)


def check_roles(names: Sequence[str]) -> None:
    """Refuses a `[model]` that names a column twice, say as its target and as its offset."""
    if len(set(names)) < len(names):
        raise CosiloError("[model] names one column for two roles. Give each its own column.")


def one_class(target: str) -> CosiloError:
    return CosiloError(
        f"The target {target!r} has only one class in all silos together. "
        "Check positive in [model], and the [where] filter."
    )


def without_text(features: list[Column]) -> list[Column]:
    for name in (column.name for column in features if column.kind == "text"):
        raise CosiloError(
            f"Feature {name!r} must be a number or list its levels. Images and text are for the "
            "kinds image, text and recipe."
        )
    return features
