"""The pieces of derived columns, as columns of Z.

The digits of a sum can show each piece of a derived number apart. So wherever the number is summed
within a group, or times another column, its pieces are too.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import polars as pl

from ...core.errors import CosiloError
from ..cells.columns import Column
from ..cells.derived.pieces import picks_rows
from ..features.follow_up import FollowUpOptions
from ..method import Array, Method, Rows
from .published import Role
from .summand import COUNTS, Summand

_MOST_PRODUCTS = 2000  # of an analysis; a silo sends half of their square in one sum


def stand_in(values: pl.Series, few_missing: bool) -> float:
    """What stands for a missing number: 0, or the mean if so few are missing that it is hidden."""
    return float(np.mean(values.drop_nulls().to_numpy())) if few_missing and values.count() else 0.0


def added_pieces(method: Method, name: str) -> list[int]:
    """The places of a column's pieces, if it is a derived number that is summed. A time is not."""
    derivation, has_times = method.derivation, isinstance(method.options, FollowUpOptions)
    return [
        i
        for i, (column, _) in enumerate(derivation.pieces)
        if column.name == name and column.kind == "number" and derivation.terms[name].kind != "flag"
        if not (has_times and column.outcome)
    ]


class _Piece(NamedTuple):
    of: str
    summand: Summand
    is_added: bool  # to a number that is summed
    picks: bool  # whether it can be zero in all but some rows that the analyst chooses


class DerivedPieces:
    """The pieces of an analysis's derived columns, in one cohort.

    A missing value has the stand-in of its column, which is the mean in those named `few`. Only a
    condition of a feature is held to the limit of a term.
    """

    def __init__(self, method: Method, rows: Rows, cohort: Array, few: Collection[str] = ()):
        self._pieces = []
        for i, (column, term) in enumerate(method.derivation.pieces):
            own = pl.Series(rows.pieces[i][cohort], nan_to_null=True)
            values = own.fill_null(stand_in(own, column.name in few)).to_numpy()
            flag = Role.EVENT if column.outcome else Role.LEVEL
            role = flag if term.kind == "flag" else Role.TARGET
            is_added = i in added_pieces(method, column.name)
            summand = Summand(f"{column.name}, piece {i}", role, cohort, values)
            self._pieces.append(_Piece(column.name, summand, is_added, picks_rows(term)))

    def of(self, columns: Collection[Column]) -> list[Summand]:
        names = {column.name for column in columns}
        return [piece.summand for piece in self._pieces if piece.of in names]

    def _added(self, names: Collection[str]) -> list[_Piece]:
        return [piece for piece in self._pieces if piece.is_added and piece.of in names]

    def added(self, name: str) -> list[Summand]:
        return [piece.summand for piece in self._added([name])]

    def interacting(self, sides: dict[str, list[Summand]]) -> Iterator[Summand]:
        """An interaction's terms with a piece in the place of a factor. `sides` has the factors."""
        own = {name: self.added(name) for name in sides}
        choices = [
            [*((each, False) for each in terms), *((each, True) for each in own[name])]
            for name, terms in sides.items()
        ]
        for factors in product(*choices) if any(own.values()) else ():
            if any(is_piece for _, is_piece in factors):
                yield reduce(Summand.times, (each for each, _ in factors))

    def products(
        self, names: Collection[str], others: Sequence[Summand], parts: Sequence[Summand] = ()
    ) -> Iterator[Summand]:
        """Of the named columns' pieces and of further `parts`, with each other and with `others`.

        Two plain numbers cannot be made to meet in a chosen row, and their product is skewed.
        """
        own = [(p.summand, p.picks) for p in self._added(names)] + [(each, True) for each in parts]
        whole = [(each, each.role in COUNTS) for each in others]
        if len(own) * (len(own) - 1) // 2 + len(own) * len(whole) > _MOST_PRODUCTS:
            raise CosiloError(
                f"[derive]: the conditions and added terms of an analysis make over "
                f"{_MOST_PRODUCTS:,} products with its columns, which is as many as can be tested. "
                "Simplify the expressions, or leave features out."
            )
        for (a, a_picks), (b, b_picks) in (*combinations(own, 2), *product(own, whole)):
            if a_picks or b_picks:
                yield a.times(b)
