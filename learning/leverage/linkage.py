"""Finding the patients of earlier releases in today's table, by keyed hashes of their cells."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from ..cells.columns import UNIT
from ..method import Array
from ..method.rows import WholeTable

Words = Mapping[str, Array]
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Links(NamedTuple):
    """What the memory knows of each of today's rows."""

    rows: Array  # the remembered row that has all the same cells, or -1
    patients: Array  # its patient's number: a remembered one, or else a new one


def _hashes(words: Words, names: Iterable[str], rows: Array) -> Array:
    hashes = np.zeros(len(rows), np.uint64)
    for name in sorted(names):
        hashes = (hashes ^ hashes >> np.uint64(32)) * _ODD + words[name][rows]
    return hashes


def _paired(old: Array, new: Array) -> tuple[Array, Array]:
    """The places of equal hashes: the first of each kind with the first, and so on."""
    if np.array_equal(old, new[: len(old)]):
        return np.arange(len(old)), np.arange(len(old))
    one, other = (
        pl.DataFrame({"hash": hashes})
        .with_row_index(name)
        .with_columns(nth=pl.col(name).rank("ordinal").over("hash"))
        for name, hashes in (("old", old), ("new", new))
    )
    pairs = one.join(other, on=["hash", "nth"])
    return pairs["old"].to_numpy(), pairs["new"].to_numpy()


def _has_only_grown(words: Words, order: Array, table: WholeTable, names: Iterable[str]) -> bool:
    in_order = len(order) <= len(table.units) and (order[1:] > order[:-1]).all()
    return bool(in_order and all((words[n] == table.words[n][: len(order)]).all() for n in names))


def link(
    words: Words, patients: Array, order: Array, table: WholeTable, tiers: Iterable[Collection[str]]
) -> Links:
    """`order` lists the remembered rows, those of the last table first and in its order.

    Without a unit, a row that has changed is a new patient, unless it is unchanged in one of the
    `tiers` of columns. So a longer follow-up does not hide one new patient in Table 1.
    """
    shared, size = words.keys() & table.words.keys(), len(table.units)
    same, whose = np.full(size, -1), np.full(size, -1)
    if UNIT in shared:
        known, first = np.unique(words[UNIT], return_index=True)
        places = np.minimum(np.searchsorted(known, table.words[UNIT]), len(known) - 1)
        if len(known) and (found := known[places] == table.words[UNIT]).any():
            whose, tiers = np.where(found, patients[first[places]], -1), ()
        else:  # the pseudonyms have been drawn again
            shared.remove(UNIT)
    left, waiting = order, np.arange(size)
    if UNIT not in table.words and _has_only_grown(words, order, table, shared):
        same[: len(order)], whose[: len(order)], left = order, patients, order[:0]
    for names in (shared, *(shared.intersection(tier) for tier in tiers)):
        if len(left) and len(waiting) and (names or names is shared):
            old, new = _paired(_hashes(words, names, left), _hashes(table.words, names, waiting))
            whose[waiting[new]] = patients[left[old]]
            same[waiting[new]] = (
                left[old] if names is shared and UNIT not in table.words.keys() - shared else -1
            )
            left, waiting = np.delete(left, old), np.delete(waiting, new)
            left = left[~np.isin(patients[left], whose)]
    whose = np.where(whose < 0, patients.max(initial=-1) + 1 + table.units, whose)
    if UNIT in table.words:
        frame = pl.DataFrame({"whose": whose, UNIT: table.units})
        whose = frame.select(pl.col("whose").min().over(UNIT)).to_series().to_numpy()
    return Links(same, whose)
