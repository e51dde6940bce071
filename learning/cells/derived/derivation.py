"""An analysis's derived columns: what they read, and their values for a table."""

import operator
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Annotated, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field

from ....core.arrays import Array
from ....core.errors import CosiloError, DataError
from ....core.settings import listed
from ..columns import ROW, UNIT, Column, Condition, Feature
from ..faults import OnFault, ignore
from ..filters import has_limits, judged
from ..reader import Cells, Notation
from ..spelling import as_text, fold, loose_key
from .evaluation import Evaluator
from .kinds import Declared, as_kind, input_term, typed, values_of
from .parsing import parse
from .pieces import can_pack, mixes, picks_rows, pieces
from .terms import Term

MAX_DERIVED, MAX_PIECES = 100, 200
_MAX_WORK = 20_000  # terms that are worked out for a row

Expressions = Annotated[
    dict[str, str],
    Field(max_length=MAX_DERIVED, exclude_if=operator.not_),  # so that older approvals hold
]

_parsed = lru_cache(maxsize=4 * MAX_DERIVED)(parse)


def _fault(name: str, why: object) -> CosiloError:
    return CosiloError(f"derive.{name}: {why}.".replace("?.", "?"))


def names_in(derive: Mapping[str, str]) -> set[str]:
    """The names of all the columns, derived or not, that the expressions use."""
    names: set[str] = set()
    for name, text in derive.items():
        try:
            names |= _parsed(text).names
        except ValueError as error:
            raise _fault(name, error) from None
    return names


def compiled(derive: Mapping[str, str], declared: Declared) -> dict[str, Term]:
    """Each expression in terms of the table's own columns."""
    terms: dict[str, Term] = {}
    folded = {fold(name): name for name in derive}

    def named(name: str) -> Term:
        if name not in terms and fold(name) in folded:
            raise ValueError(
                f"{name!r} cannot be used before the derived column {folded[fold(name)]!r}, nor "
                "in another spelling; move that up, or give it a name that no input has"
            )
        return terms.get(name) or input_term(name, declared)

    for name, text in derive.items():
        if name in (ROW, UNIT):
            raise _fault(name, "this name is reserved; choose another")
        try:
            terms[name] = typed(_parsed(text), named, declared)
        except ValueError as error:
            raise _fault(name, error) from None
        if not terms[name].names:
            raise _fault(name, "it is the same in every row; use a column of the table in it")
    return terms


class Piece(NamedTuple):
    of: Column
    term: Term


class Derivation:
    """The derived columns among those that an analysis reads or filters on."""

    def __init__(
        self,
        derive: Mapping[str, str],
        declared: Declared,
        columns: Collection[Column],
        where: Mapping[str, Condition],
    ) -> None:
        self._declared, self._where, self._columns = declared, where, columns
        terms = compiled(derive, declared)
        read = {c.name: self._as_read(terms[c.name], c) for c in columns if c.name in terms}
        self.terms = {name: terms[name] for name in where if name in terms} | read
        for name, term in self.terms.items():
            if term.kind == "date":
                raise _fault(name, "it is a date; subtract another, compare it, or take its YEAR")
            if name in where:
                self._check_filter(name, term)
        work = sum(term.size for term in (*self.terms.values(), *(p.term for p in self.pieces)))
        if len(self.pieces) > MAX_PIECES or work > _MAX_WORK:
            raise CosiloError(
                f"[derive]: an analysis may use {MAX_PIECES} conditions and added terms, and "
                f"{_MAX_WORK:,} steps for a row. Simplify it, or split it into several."
            )

    def _as_read(self, term: Term, column: Column) -> Term:
        """The term as the column is read. A misfit is refused here, as no row may cause a fault."""
        name = column.name
        if column.kind == "text" and not column.censored:
            raise _fault(name, "it cannot be free text; list its levels under [features]")
        if column.kind in ("number", "text") and term.kind != "date":
            if number := as_kind(term, "number", self._declared):
                return number
            raise _fault(name, "it gives text; list its levels under [features]")
        is_flag = column.kind == "binary" and not (column.negative or column.competing)
        if is_flag and loose_key(column.positive or "1") == 1:
            term = as_kind(term, "flag", self._declared) or term
        if (values := values_of(term, self._declared)) is None:
            if is_flag:
                raise _fault(name, "it need not be 0 or 1; end it in a comparison, such as > 0")
            return term
        cells = pl.Series(sorted(values))
        try:
            Cells({name: cells}, len(cells), notation=Notation(decimal=".")).typed([column])
        except DataError:
            wanted = "its levels" if column.levels else "`positive` and `negative`"
            raise _fault(
                name, f"it can be {listed(as_text(cells))}; name each of these in {wanted}"
            ) from None
        return term

    def _check_filter(self, name: str, term: Term) -> None:
        condition, values = self._where[name], values_of(term, self._declared)
        if term.kind == "text" and has_limits(condition):
            raise _fault(name, "it gives text; list the values to keep in [where]")
        levels = [level for c in self._columns if c.name == name for level in c.levels]
        known = {loose_key(str(value)) for value in (*(values or ()), *levels)}
        for value in (*(condition.one_of or ()), *condition.none_of):
            if values is not None and loose_key(value) not in known:
                raise _fault(name, f"it is never {value!r}; correct that or the filter")

    def _column(self, term: Term) -> Column:
        name, given = term.value, self._declared.get(term.value)
        if term.kind == "text" and isinstance(given, Feature) and given.levels:
            return Column(name, "level", given.levels, given.merge)
        if term.kind == "flag":
            return Column(name, "binary")
        return Column(name, "number" if term.kind == "number" else "text")

    @cached_property
    def leaves(self) -> dict[Term, Column]:
        found = (each for term in self.terms.values() for each in term.walk())
        return {term: self._column(term) for term in found if term.op == "input"}

    def of(self, columns: Collection[Column]) -> dict[str, Term]:
        return {c.name: self.terms[c.name] for c in columns if c.name in self.terms}

    def identity(self, name: str) -> str:
        """What a column goes by from one study to the next, whatever each calls it."""
        term = self.terms.get(name, Term("input", value=name))
        return term.value if term.op == "input" else sha256(repr(term).encode()).hexdigest()

    def sources(self, columns: Collection[Column]) -> list[Column]:
        """The table's own columns behind these."""
        names = {name for term in self.of(columns).values() for name in term.names}
        own = [column for column in columns if column.name not in self.terms]
        return own + [column for column in self.leaves.values() if column.name in names]

    def _summed(self) -> Iterator[tuple[Column, Term]]:
        return ((c, self.terms[c.name]) for c in self._columns if c.name in self.terms)

    @cached_property
    def pieces(self) -> list[Piece]:
        return [
            Piece(column, piece)
            for column, term in self._summed()
            for piece in pieces(term, as_levels=column.kind != "number")
        ]

    def picking(self) -> list[Column]:
        """The columns that can be zero in all but some rows that the analyst chooses."""
        parted = {piece.of.name for piece in self.pieces}
        return [
            column
            for column, term in self._summed()
            if column.kind != "number" or column.name in parted or picks_rows(term)
        ]

    def untested(self) -> list[str]:
        """The numbers whose sums the leverage test cannot vouch for."""
        return [c.name for c, term in self._summed() if c.kind == "number" and can_pack(term)]

    def mixed(self, names: Collection[str]) -> list[str]:
        """Those of these columns of which a single value could tell whose it is."""
        return [c.name for c, term in self._summed() if c.name in names and mixes(term)]

    def _cells(self, cells: Cells, term: Term) -> pl.Series:
        column, name = self.leaves[term], term.value
        among = judged(cells, column, self._where.get(name))
        if term.kind == "date":
            return cells.checked(name, cells.dates(name), among)
        if column.kind == "text":
            cells.checked(name, cells.read(column), among)
            return cells.each(name, fold, pl.String).set(cells.text(name).is_null(), None)
        if column.kind == "number":  # so that a 32-bit 0.1 meets `= 0.1`
            return cells.checked(name, cells.numbers(name, as_printed=True), among)
        (values,) = cells.typed([column], among)
        return pl.Series(map(fold, column.levels)).gather(values) if column.levels else values

    def applied(self, cells: Cells, on_fault: OnFault | None = None) -> tuple[Cells, Evaluator]:
        """The table with its derived columns, which hide any of its own that have their names.

        Faults are those of the inputs. A derived value that is unfit counts as missing, since a
        refusal would tell the analyst about whichever row they chose.
        """
        cells = copy(cells)
        cells.on_fault = on_fault or cells.on_fault
        evaluator = Evaluator(lambda term: self._cells(cells, term), cells.height)
        own = {name: evaluator.column(term) for name, term in self.terms.items()}
        cells.derived = Cells(own, cells.height, notation=Notation(decimal="."), on_fault=ignore)
        return cells, evaluator

    def check_filled(self, cells: Cells, evaluator: Evaluator) -> None:
        """Refuses an input that is empty in every row, if no row could be used without it."""
        needed = [term for column, term in self._summed() if column.required]
        for leaf in dict.fromkeys(leaf for term in needed for leaf in _needed(term)):
            if np.isnan(evaluator.values(leaf)).all():
                cells.check_filled(pl.Series(leaf.value, [None]))

    def piece_values(self, evaluator: Evaluator) -> list[Array]:
        """Each of `pieces` by row. A piece is missing where the column that it is part of is."""
        known = {name: ~np.isnan(evaluator.values(self.terms[name])) for name in self.terms}
        return [
            np.where(known[column.name], np.nan_to_num(evaluator.values(term)), np.nan)
            for column, term in self.pieces
        ]


def _needed(term: Term) -> Iterator[Term]:
    if term.op == "input":
        yield term
    if term.op not in ("AND", "OR", "COALESCE", "IS NULL"):
        for arg in term.args[:1] if term.op == "if" else term.args:
            yield from _needed(arg)
