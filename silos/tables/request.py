"""What is asked of a file or query, and what its reader gives back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from ...core.errors import DataError
from ...core.settings import suggestion
from ...learning.cells.faults import OnFault, find_column, refuse
from ...learning.cells.numerals import unmistakable
from ...learning.cells.spelling import as_text, fold, positions
from ..source import Source


@dataclass(frozen=True)
class Raw:
    """The columns that were asked for, under the study's names and not yet typed."""

    header: list[str]  # all of the table's, as the site writes them
    columns: dict[str, pl.Series]
    height: int
    place: Callable[[int], str]  # a row's file and line, for the operator
    likely_decimal: str = "."
    files: Path | None = None  # the real path of the folder of its images


def joined(parts: list[pl.Series]) -> pl.Series:
    """One column from its pieces, which may have been stored with different types."""
    kinds = {part.dtype for part in parts if part.null_count() < len(part)} or {parts[0].dtype}
    if len(kinds) == 1:
        return pl.concat([part.cast(*kinds) for part in parts], rechunk=False)
    if all(kind.is_numeric() for kind in kinds):
        frames = [part.to_frame("cells") for part in parts]
        return pl.concat(frames, how="vertical_relaxed").to_series()
    return pl.concat(
        [
            unmistakable(as_text(part)) if part.dtype.is_numeric() else as_text(part)
            for part in parts
        ]
    )


@dataclass(frozen=True)
class TableRequest:
    source: Source
    names: Collection[str] = ()  # as the study has them
    numbers: Collection[str] = ()  # those that a reader may give as numbers, not as written
    optional: Collection[str] = ()
    labels: Mapping[str, str] = field(default_factory=dict)  # for names that are not public
    private: Collection[str] = ()  # those that may be a column which the silo keeps private
    to_predict: bool = False  # empty rows count, and the silo's file may name absent columns
    public: Collection[str] = ()  # the study's own, if none of them may be the unit
    on_fault: OnFault = refuse

    def label(self, name: str) -> str:
        return self.labels.get(name) or f"Column {name!r}"

    def expected(self) -> set[str]:
        """Folded names by which to know the header."""
        source = self.source
        return set(map(fold, [*self.names, *source.rename, *source.recode, *source.scale]))

    def renamed(self, header: list[str], where: str) -> list[str]:
        names = list(header)
        for old, new in self.source.rename.items():
            if (position := self._named_by("rename", old, [header], where)) is not None:
                names[position] = new
        return names

    def settings(self, key: str, header: list[str], where: str) -> dict[int, str]:
        """The entries of `recode` or `scale` by position. They may use either name of a column."""
        headers = [self.renamed(header, where), header]
        found: dict[int, str] = {}
        for name in getattr(self.source, key):
            if (position := self._named_by(key, name, headers, where)) in found:
                raise DataError(
                    f"`{key}` in the silo's file names one column twice. Remove one entry.",
                    f"{where}: {found[position]!r} and {name!r} are the same column.",
                )
            if position is not None:
                found[position] = name
        return found

    def _named_by(self, key: str, name: str, headers: list[list[str]], where: str) -> int | None:
        label = f"A column that `{key}` names in the silo's file"
        for header in headers:
            if (position := find_column(name, header, where, label)) is not None:
                return position
        if self.to_predict:
            return None
        raise DataError(
            f"{label} is not in the table. Correct or remove that entry.",
            f"{where} has no column {name!r}; {suggestion(name, headers[0])}",
        )

    def select(self, header: list[str], where: str) -> dict[str, int]:
        """The position of each name that the table has."""
        renamed = self.renamed(header, where)

        def own(name: str) -> list[str]:
            """The silo's own file may use the site's name for a column; a study may not."""
            return renamed if positions(name, renamed) else header

        private = () if self.to_predict else self.source.private
        hidden = {at for name in private for at in positions(name, own(name))}
        unit = self.source.unit if self.public else None
        units = positions(unit, own(unit)) if unit else []
        found: dict[str, int] = {}
        for name in self.names:
            label = self.labels.get(name, "")
            position = find_column(name, own(name) if label else renamed, where, label)
            if position in units and name in self.public:
                raise DataError(
                    f"Column {name!r} tells whose a row is (the table's `unit`), so it cannot be "
                    "a feature, filter or outcome. Leave it out of the study."
                )
            if position in units and not label:  # an earlier study's column
                continue
            if position is not None and (position not in hidden or name in self.private):
                found[name] = position
            elif name not in self.optional:
                hint = suggestion(name, renamed)[:1000]
                raise DataError(
                    f"{self.label(name)} is not in the table. Correct its name, or "
                    "map the site's name to it with `rename` in the silo's file.",
                    f"{where} has no column {name!r}; {hint}"
                    if position is None
                    else f"The silo's file lists {name!r} as private, so studies do not see it.",
                )
        first: dict[int, str] = {}
        for name, position in found.items():
            if name not in self.labels and (other := first.setdefault(position, name)) != name:
                raise DataError(
                    f"{other!r} and {name!r} are one column of the table. Spell it one way in "
                    "the study, or add the other column."
                )
        return found

    def numeric(self, header: list[str], where: str) -> set[int]:
        """The positions that are needed only as numbers. Codes are matched as written."""
        selected = self.select(header, where)
        as_written = {at for name, at in selected.items() if name not in self.numbers}
        return set(selected.values()) - as_written - self.settings("recode", header, where).keys()
