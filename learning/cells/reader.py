"""Typing a table's cells by the study's schema, alike at a silo and in a packaged model."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import polars as pl

from ...core.errors import DataError
from ...core.images import Folder
from . import censored, dates
from .columns import Column
from .faults import (
    AS_MISSING,
    EITHER,
    INFINITE,
    LOOKALIKES,
    MAP,
    NOT_A_NUMBER,
    SEVERAL,
    STILL_READ,
    TWO_WAYS,
    UNDECLARED,
    UNLIKE,
    UNLISTED,
    OnFault,
    Reading,
    refuse,
)
from .images import read_images
from .levels import AMBIGUOUS, UNKNOWN, Levels, answer, truth
from .numerals import MarkEvidence, read_numerals, tidy, unmistakable
from .spelling import MISSING, MISSING_FOLDED, SPACES, Spellings, as_text, fold, key, loose_key

T = TypeVar("T")


@dataclass(frozen=True)
class Notation:
    """How one site writes its cells. Columns go by the study's names."""

    missing: tuple[str, ...] = ()
    decimal: str | None = None
    thousands: bool = False  # the mark that is not the decimal one groups thousands
    likely_decimal: str = "."  # where no numeral shows which it is
    recode: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    scale: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # times, plus
    date_order: str | None = None
    files: Folder = field(default_factory=Folder)


@dataclass
class Cells:
    """Raw columns of any plain type, under the study's names."""

    raw: dict[str, pl.Series]
    height: int
    numeric: Collection[str] = ()  # the columns whose numerals show the decimal mark
    notation: Notation = field(default_factory=Notation)
    place: Callable[[int], str] = lambda row: f"Row {row + 1}"
    labels: Mapping[str, str] = field(default_factory=dict)  # for names that are not public
    on_fault: OnFault = refuse
    derived: "Cells | None" = None  # an analysis's own columns
    _read: dict[object, Reading] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, cells in self.raw.items():
            if cells.dtype.is_nested() or cells.dtype == pl.Object:
                raise DataError(
                    f"{self.label(name)} holds lists or objects. Store it as numbers or text.",
                    f"Column {name!r} has type {cells.dtype}.",
                )

            if "" in self.notation.recode.get(name, ()):  # so that empty cells are looked up too
                text = as_text(cells).fill_null("")
                self.raw[name] = text if cells.dtype == pl.String else unmistakable(text)

    def holding(self, name: str) -> "Cells":
        """The cells that hold this column: the derived ones, or else the table's own."""
        return self.derived if self.derived and name in self.derived.raw else self

    def label(self, name: str) -> str:
        return self.labels.get(name, f"Column {name!r}")

    def all_rows(self) -> pl.Series:
        return pl.repeat(True, self.height, eager=True)

    def typed(self, columns: Iterable[Column], among: pl.Series | None = None) -> list[pl.Series]:
        """Each column in its type, for every row. Only a fault in the rows `among` counts."""
        typed = []
        for column in columns:
            typed.append(self.checked(column.name, self.read(column), among))
            if column.positive is not None and not column.negative:
                others = self.others(column, among)
                if others.drop_nulls().n_unique() > 1:
                    rarer = others != others.drop_nulls().mode().min()
                    self.checked(column.name, Reading.of(others, {SEVERAL: rarer}))
        return typed

    def others(self, column: Column, among: pl.Series | None) -> pl.Series:
        """Of a binary column: what each cell that counts as 0 says, and null for the rest."""
        mark, flags = self.mark(column.name), self.read(column).values

        def said(cell: str) -> str:
            value = answer(cell, column.positive, mark)
            return value if isinstance(value, str) else f"{float(value) + 0.0:.15g}"

        counted = (flags == 0).fill_null(False) & (self.all_rows() if among is None else among)
        return _without(self.each(column.name, said, pl.String), ~counted)

    def checked(self, name: str, reading: Reading, among: pl.Series | None = None) -> pl.Series:
        """A reading's values. Faults go to `on_fault`, and are missing if that lets them pass."""
        values = reading.values
        for why, at in reading.faults.items():
            rows = (at if among is None else at & among).arg_true()
            if len(rows):
                cell = as_text(self.raw[name].slice(rows[0], 1))[0] or ""
                more = f" ({len(rows) - 1} more rows have this fault)" if len(rows) > 1 else ""
                detail = f"{self.place(rows[0])}, column {name!r}: {cell[:200]!r}{more}."
                fault = DataError(f"{self.label(name)} has {why}", detail)
                self.on_fault(fault, STILL_READ.get(why, AS_MISSING))
            values = values if why in STILL_READ else _without(values, at)
        return values.alias(name)

    def check_filled(self, values: pl.Series) -> None:
        if self.height and not values.count():
            fault = DataError(
                f"{self.label(values.name)} is empty in every row, so no row can be used. Fill it "
                "in, leave it out of the study, or leave this silo out of the study's silos."
            )
            self.on_fault(fault, "This silo adds only noise.")

    def read(self, column: Column) -> Reading:
        if column.name not in self.raw:
            kind = {"level": pl.Int32, "text": pl.String}.get(column.kind, pl.Float64)
            return Reading(pl.repeat(None, self.height, dtype=kind, eager=True))
        if (asked := repr(column)) not in self._read:
            self._read[asked] = self._typed(column)
        return self._read[asked]

    def _typed(self, column: Column) -> Reading:
        name = column.name
        if column.image:
            return read_images(self.text(name), self.notation.files)
        if column.censored:
            return self._censored(name)
        if column.kind == "text":
            return Reading(as_text(self.raw[name]) if column.verbatim else self.text(name))
        if column.kind == "number":
            numbers = self.numbers(name)
            faults = dict(numbers.faults)
            if column.minimum is not None:
                low = f"a value below {column.minimum:g}. Correct it, {MAP}."
                faults[low] = numbers.values < column.minimum
            if limits := column.fit_within:
                faults[limits.fault] = ~numbers.values.is_between(limits.low, limits.high)
                if limits.gap:
                    faults[limits.gap] = numbers.gaps()
            return Reading.of(numbers.values, faults)
        faults = self.numbers(name).faults if name in self.notation.scale else {}
        mark = self.mark(name)
        if column.kind == "level":
            codes = self.each(name, Levels(column, mark).meaning, pl.Int32)
            wrong = {UNDECLARED: codes == UNKNOWN, EITHER: codes == AMBIGUOUS}
            named = Levels(column).codes
            return Reading.of(codes, faults | wrong | self.lookalikes(name, named, named))
        positive, negative = column.positive, column.negative
        causes = {loose_key(cause): code for code, cause in enumerate(column.competing, 2)}

        def coded(cell: str) -> int | None:
            return causes.get(loose_key(cell, mark)) or truth(cell, positive, mark, negative)

        flags = self.each(name, coded, pl.Float64)
        why = UNLISTED if negative else column.not_binary if positive is None else UNLIKE
        return Reading.of(flags, faults | {why: flags == UNKNOWN})

    def _censored(self, name: str) -> Reading:
        exact, text, site = self.numbers(name), tidy(as_text(self.raw[name])), self.notation
        sides, numerals = censored.parted(text)
        sides = _without(sides, text.is_in([*site.missing, *site.recode.get(name, ())]))
        bare = replace(site, missing=(), recode={})  # where 99 means missing, ">99" does not
        bounds = replace(self, raw=self.raw | {name: numerals}, notation=bare, _read={})
        limits, is_bound = bounds.numbers(name), sides.is_not_null()
        faults = {why: at & ~is_bound for why, at in exact.faults.items()}
        for why, at in limits.faults.items():
            faults[why] = (at & is_bound) | faults.get(why, False)
        sides = -sides if site.scale.get(name, (1, 0))[0] < 0 else sides
        values = limits.values.zip_with(is_bound, exact.values)
        return Reading.of(censored.written(sides, values), faults)

    def lookalikes(
        self, name: str, asked: Collection[str], named: Collection[str]
    ) -> dict[str, pl.Series]:
        """The rows with 250.10 where the study asks for 250.1, if the column has both."""
        codes = {key(word) for word in asked}
        fractions = {code for code in codes if not isinstance(code, str) and code % 1}
        if not fractions or self.raw[name].dtype.is_numeric():
            return {}
        text = self.each(name, lambda cell: cell.strip(SPACES).replace(",", "."), pl.String)
        keys = {word: key(word) for word in text.drop_nulls().unique() if key(word) in fractions}
        found = list(keys.values())
        others = [word for word in keys if found.count(keys[word]) > 1 and word not in named]
        return {LOOKALIKES: text.is_in(others)} if others else {}

    def mark(self, name: str) -> str:
        """The decimal mark of the text that `each` gives."""
        as_written = self.raw[name].dtype == pl.String and name not in self.notation.scale
        return (as_written and self.notation.decimal) or "."

    def each(self, name: str, meaning: Callable[[str], T], kind: type[pl.DataType]) -> pl.Series:
        """`meaning` of each cell's text in the study's codes and units, once for each distinct."""
        if name in self.notation.scale:
            return _by_distinct(self.numbers(name).values, meaning, kind)
        recoded, missing = self._recoder(name), Spellings(self.notation.missing, self.mark(name))

        def in_study_codes(cell: str) -> T | None:
            if (new := recoded(cell)) is not None:
                return meaning(new) if new else None
            return None if missing.find(cell) or not cell.strip(SPACES) else meaning(cell)

        return _by_distinct(self.raw[name], in_study_codes, kind)

    def _recoder(self, name: str) -> Callable[[str], str | None]:
        recode = self.notation.recode.get(name, {})
        old = Spellings(recode, self.mark(name))

        def recoded(cell: str) -> str | None:
            new = {recode[word] for word in old.find(cell)}
            return new.pop() if len(new) == 1 else None

        return recoded

    def text(self, name: str, *, is_identifier: bool = False) -> pl.Series:
        """The cells as trimmed text. An identifier may be 999 even where 999 means missing."""
        codes = [code for code in self.notation.missing if not (is_identifier and code.isdigit())]
        if name in self.notation.recode or name in self.notation.scale:
            text, missing = self.each(name, str, pl.String), list(MISSING)
        else:
            text, missing = as_text(self.raw[name]), [*MISSING, *codes]
        text = text.str.strip_chars(SPACES).str.replace_all("\r\n", "\n", literal=True)
        return _without(text, text.is_in(missing))

    def dates(self, name: str) -> Reading:
        """The cells as days since 1970. Any time of day is left out."""
        if (name, "dates") not in self._read:
            text, order = dates.without_time(self.text(name)), self.notation.date_order
            missing = {*self.notation.missing}
            days = _by_distinct(
                text,
                lambda cell: None if cell in missing else dates.day_of(cell, order),
                pl.Float64,
            )
            faults = {why: days == code for code, why in dates.FAULTS.items()}
            self._read[name, "dates"] = Reading.of(days, faults)
        return self._read[name, "dates"]

    def numbers(self, name: str, *, as_printed: bool = False) -> Reading:
        """The cells as numbers. `as_printed` is slower, but reads a 32-bit 0.1 as just 0.1."""
        cells = self.raw[name]
        as_printed &= cells.dtype == pl.Float32
        if (name, as_printed) not in self._read:
            if as_printed or cells.dtype == pl.Decimal:
                cells = cells.cast(pl.String).cast(pl.Float64)
            self._read[name, as_printed] = self._numbers(name, cells)
        return self._read[name, as_printed]

    def _numbers(self, name: str, cells: pl.Series) -> Reading:
        notation = self.notation
        faults: dict[str, pl.Series] = {}
        if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
            values = cells.cast(pl.Float64)
        else:
            values, faults = self._from_text(tidy(as_text(cells)))
        codes = [float(code) for code in map(key, notation.missing) if not isinstance(code, str)]
        if codes:
            stored = pl.Series(codes).cast(pl.Float32 if cells.dtype == pl.Float32 else pl.Float64)
            values = _without(values, values.is_in(stored.cast(pl.Float64).implode()))
        if name in notation.recode:
            new = _by_distinct(self.raw[name], self._recoder(name), pl.String)
            numbers = new.cast(pl.Float64, strict=False)
            values = numbers.zip_with(new.is_not_null(), values)
            faults = {why: at & new.is_null() for why, at in faults.items()}
            wrong = numbers.is_null() & ~new.is_in(MISSING)
            faults["a cell that `recode` maps to no number. Correct the silo's file."] = wrong
        if name in notation.scale:
            times, plus = notation.scale[name]
            # 70 / 100 is the double that "0.7" is read as; 70 * 0.01 is not.
            whole = abs(times) < 1 and (1 / times).is_integer()
            scaled = values.to_numpy() / (1 / times) if whole else values.to_numpy() * times
            values = pl.Series(scaled + plus)
        if not values.is_finite().all():
            values = values.fill_nan(None)
            faults[INFINITE] = values.is_infinite()
        return Reading.of(values, faults)

    def _from_text(self, text: pl.Series) -> tuple[pl.Series, dict[str, pl.Series]]:
        notation = self.notation
        text = _without(text, text.is_in([*MISSING, *notation.missing]))
        values, two_ways = read_numerals(
            text, notation.decimal, notation.thousands, lambda: self._decimal_marks
        )
        unread = values.is_null() & text.is_not_null()
        if unread.any():
            words = text.str.to_lowercase()
            flags = words.replace_strict({"true": 1.0, "false": 0.0}, default=None)
            values = values.fill_null(flags)
            missing = [*MISSING_FOLDED, *map(fold, notation.missing)]
            unread = values.is_null() & ~words.is_in(missing)
        return values, {NOT_A_NUMBER: unread & ~two_ways, TWO_WAYS: two_ways}

    @cached_property
    def _decimal_marks(self) -> frozenset[str]:
        texts = [self.raw[name] for name in self.numeric if name in self.raw]
        marks = [MarkEvidence.of(tidy(text)).marks for text in texts if text.dtype == pl.String]
        # A likely comma makes "1.234" doubtful, but is not enough to settle "1,234".
        return frozenset().union(*marks) or frozenset({".", self.notation.likely_decimal})


def _without(cells: pl.Series, rows: pl.Series) -> pl.Series:
    return cells.set(rows.fill_null(False), None) if rows.any() else cells


def _by_distinct(
    cells: pl.Series, meaning: Callable[[str], object], kind: type[pl.DataType]
) -> pl.Series:
    if not (cells.dtype.is_integer() or cells.dtype.is_float()):
        cells = as_text(cells)
    distinct = cells.drop_nulls().unique()
    meanings = [None if cell is None else meaning(cell) for cell in as_text(distinct)]
    if not meanings:
        return pl.repeat(None, len(cells), dtype=kind, eager=True)
    new = pl.Series(meanings, dtype=kind)
    if cells.dtype == pl.String:  # which takes half the time
        return new.gather(cells.cast(pl.Enum(distinct)).to_physical()).alias(cells.name)
    return cells.replace_strict(distinct, new, default=None, return_dtype=kind)


def complete(columns: Iterable[Column], typed: Iterable[pl.Series], rows: pl.Series) -> pl.Series:
    """Those of `rows` that lack no required value, and have every time `after` its start."""
    read = list(zip(columns, typed, strict=True))
    for column, values in read:
        if column.required and values.has_nulls():
            rows = rows & values.is_not_null()
        for start in (start for other, start in read if other.name == column.after):
            rows = rows & (values > start * (1 + 1e-8)).fill_null(False)  # beyond rounding error
    return rows
