"""A protocol: the envelope within which analyses run under one approval."""

from collections.abc import Iterable, Mapping
from datetime import date
from typing import Annotated, Self

from pydantic import Field, model_validator

from ...core.errors import CosiloError
from ...core.settings import Name, Settings, listed
from ..cells.columns import MAX_LEVELS, Column, Condition
from ..cells.derived.derivation import Expressions
from ..cells.filters import both
from ..cells.spelling import loose_key
from .kinds import method_class

MAX_RUNS = 1000
Choices = Annotated[tuple[Condition, ...], Field(min_length=1, max_length=MAX_LEVELS)]


def _outside(what: str, key: str) -> CosiloError:
    return CosiloError(
        f"{what} is outside the protocol. Change the analysis, or add it to [protocol] {key}, "
        "which every operator must then approve anew."
    )


class StudyProtocol(Settings):
    """`[protocol]`: what analyses may do without a new approval."""

    name: Name = Field(description="The name under which operators know it.")
    columns: tuple[str, ...] = Field(
        min_length=1, description="The columns that an analysis may use, outcomes included."
    )
    derive: Expressions = Field(
        {}, description="The derived columns that an analysis may use. `columns` has their inputs."
    )
    kinds: tuple[str, ...] = Field(min_length=1, description="The kinds of analysis.")
    filters: dict[str, Choices] = Field(
        {},
        description="For each column, the values and the conditions that `[where]` may use, such "
        'as `{ sex = ["f", "m"], age = [{ below = 65 }, { min = 65 }] }`. Values may be combined.',
    )
    where: dict[str, Condition] = Field(
        {}, description="The cohort: filters that apply to every analysis."
    )
    known: tuple[str, ...] = Field(
        (), description="The cohort: a row that lacks one of these is left out of every analysis."
    )
    runs: int = Field(ge=1, le=MAX_RUNS, description="The most runs, of all its studies together.")
    expires: date = Field(description="Its last day in UTC, such as `2030-12-31`.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for kind in self.kinds:
            method_class(kind)
        for column, choices in self.filters.items():
            if Condition() in choices:
                raise ValueError(f"filters: a condition on {column!r} is empty; remove it")
            if any(both(self.where.get(column), choice).one_of == () for choice in choices):
                raise ValueError(f"filters: a value of {column!r} is not in the cohort; remove it")
        return self

    def cohort(self) -> dict[str, Condition]:
        known = {name: both(self.where.get(name), Condition(known=True)) for name in self.known}
        return self.where | known

    def within_cohort(self, where: Mapping[str, Condition]) -> dict[str, Condition]:
        cohort = self.cohort()
        return cohort | {name: both(cohort.get(name), own) for name, own in where.items()}

    def _allows(self, column: str, condition: Condition) -> bool:
        choices = self.filters.get(column, ())
        if condition in (*choices, self.where.get(column)):
            return True
        values = {*(condition.one_of or ()), *condition.none_of}
        only_values = condition.stated().keys() <= {"one_of", "none_of"}
        return only_values and values <= {choice.value() for choice in choices}

    def check_derived(self, derive: Mapping[str, str], inputs: Iterable[Column]) -> None:
        """Refuses unlisted expressions, and merges in their inputs: both can act as filters."""
        for name in (name for name, text in derive.items() if self.derive.get(name) != text):
            raise _outside(f"The derived column {name!r}, as it is written,", "derive")
        for name in (column.name for column in inputs if column.merge):
            raise CosiloError(
                f"Merging levels of {name!r} would change a derived column of the protocol. "
                "Remove the merge, and derive the merged levels in [protocol] derive."
            )

    def check(self, kind: str, columns: Iterable[Column], where: Mapping[str, Condition]) -> None:
        """Refuses an analysis that is outside. `where` is its own, without the cohort."""
        if kind not in self.kinds:
            raise _outside(f"The kind {kind!r}", "kinds")
        read = {column.name: column for column in columns}
        if strangers := [name for name in read if name not in (*self.columns, *self.derive)]:
            raise _outside(f"The column {listed(strangers)}", "columns")
        for name, condition in where.items():
            if not self._allows(name, condition):
                raise _outside(f"The filter on {name!r}, as it is written,", "filters")
        for name, condition in (*self.where.items(), *where.items()):
            for values in (condition.one_of or (), condition.none_of) if name in read else ():
                _check_merges(read[name], {loose_key(value) for value in values})


def _check_merges(column: Column, named: set[object]) -> None:
    """A filter on a level takes all that is merged into it, and so could be aimed by a merge."""
    for level, merged in column.merge.items():
        if loose_key(level) in named and not set(map(loose_key, merged)) <= named:
            raise CosiloError(
                f"Merging {listed(merged)} into {level!r} would take the filter on "
                f"{column.name!r} outside the protocol. Give the merged level a name of its own, "
                "and filter on the values themselves."
            )
