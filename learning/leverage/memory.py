"""One silo's part of all that a table has released. It is patient data, and never leaves.

A column of Z is a cohort times a vector of values. Each is kept once, however many columns share
it, and over the rows that existed then. A row whose cells change is kept again, as another row of
the same patient if that can be told.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..method import Array, Arrays
from ..method.rows import WholeTable
from .linkage import link
from .published import Published
from .summand import Summand

_CELLS_AT_ONCE = 150_000  # which stay in the processor's cache


class Vector(NamedTuple):
    name: str
    known: Array
    values: Array


class Entry(NamedTuple):
    """A column of Z, by the places of its cohort and its vector."""

    cohort: int
    vector: int | None


def padded(array: Array, size: int) -> Array:
    return np.pad(array, (0, size - len(array))) if len(array) < size else array


_numbers = partial(np.zeros, 0, np.int64)


@dataclass(frozen=True)
class Memory:
    releases: dict[Published, list[Entry]] = field(default_factory=dict)
    cohorts: list[Array] = field(default_factory=list)
    vectors: list[Vector] = field(default_factory=list)
    patients: Array = field(default_factory=_numbers)  # each row's
    words: Arrays = field(default_factory=dict)
    is_number: dict[str, bool] = field(default_factory=dict)
    places: Array = field(default_factory=_numbers)  # of the latest table's rows
    exposed: Array = field(default_factory=_numbers)  # patients whom a waiver has singled out

    def with_table(self, table: WholeTable, tiers: Iterable[Collection[str]]) -> "Memory":
        """With today's rows among its own, at `places`."""
        size, today = len(self.patients), np.arange(len(table.units))
        if not size:
            return Memory({}, [], [], table.units, dict(table.words), dict(table.is_number), today)
        order = np.concatenate([self.places, np.delete(np.arange(size), self.places)[::-1]])
        places, whose = link(self.words, self.patients, order, table, tiers)
        new = places < 0
        places[new] = size + np.arange(new.sum())
        patients = padded(self.patients.copy(), size := size + int(new.sum()))
        patients[places] = whose
        words = {name: padded(own, size) for name, own in self.words.items()}
        for name, own in table.words.items():
            words[name] = words[name].copy() if name in words else np.zeros(size, own.dtype)
            words[name][places] = own
        is_number = self.is_number | dict(table.is_number)
        return replace(self, patients=patients, words=words, is_number=is_number, places=places)

    def with_release(self, release: Published, summands: Sequence[Summand]) -> "Memory":
        """With one more release, whose summands are over the rows of the latest table."""
        cohorts, vectors, entries = list(self.cohorts), list(self.vectors), []
        found: dict[int, tuple[int, Array]] = {}
        for summand in summands:
            if id(summand.cohort) not in found:
                cohort = np.zeros(len(self.patients), bool)
                cohort[rows := self.places[summand.cohort]] = True
                found[id(summand.cohort)] = len(cohorts), rows
                cohorts.append(cohort)
            place, rows = found[id(summand.cohort)]
            vector = None
            if summand.values is not None:
                vector = _store(vectors, summand.name, cohorts[place], rows, summand.values)
            entries.append(Entry(place, vector))
        releases = self.releases | {release: entries}
        return replace(self, releases=releases, cohorts=cohorts, vectors=vectors)

    def keeping(self, releases: dict[Published, list[Entry]]) -> "Memory":
        """With these releases alone, and nothing that they do not need."""
        entries = [entry for own in releases.values() for entry in own]
        cohorts = {old: new for new, old in enumerate(sorted({e.cohort for e in entries}))}
        used = sorted({entry.vector for entry in entries if entry.vector is not None})
        vectors: dict[int | None, int] = {old: new for new, old in enumerate(used)}
        return replace(
            self,
            releases={
                release: [Entry(cohorts[e.cohort], vectors.get(e.vector)) for e in own]
                for release, own in releases.items()
            },
            cohorts=[self.cohorts[old] for old in cohorts],
            vectors=[self.vectors[old] for old in used],
        )

    def entries(self, releases: Iterable[Published]) -> list[Entry | None]:
        """Their columns in turn, with None for those of a release that this silo had no part in."""
        return [e for r in releases for e in self.releases.get(r, [None] * len(r.roles))]

    @cached_property
    def _order(self) -> Array | None:
        """The rows by patient, unless they are so already and each patient has one."""
        in_order = (np.diff(self.patients) > 0).all()
        return None if in_order else np.argsort(self.patients, kind="stable")

    def blocks(self, entries: Sequence[Entry | None]) -> Iterator[tuple[Array, Array]]:
        """Patients and their rows of Z, some at a time. None is a column of other silos alone."""
        order, size = self._order, len(self.patients)
        patients = self.patients if order is None else self.patients[order]
        cuts = patients[:: max(_CELLS_AT_ONCE // max(len(entries), 1), 2048)]
        starts = np.unique(np.searchsorted(patients, cuts)).tolist()
        used = {entry.cohort for entry in entries if entry}
        for start, end in zip(starts, [*starts[1:], size], strict=False):
            rows = slice(start, end) if order is None else order[start:end]
            block = np.empty((end - start, len(entries)), order="F")
            cohorts = {i: _part(self.cohorts[i], rows, end - start) * 1.0 for i in used}
            for column, entry in zip(block.T, entries, strict=True):
                if entry is None or entry.vector is None:
                    column[:] = 0 if entry is None else cohorts[entry.cohort]
                else:
                    values = _part(self.vectors[entry.vector].values, rows, len(column))
                    np.multiply(values, cohorts[entry.cohort], out=column)
            if order is None:
                yield patients[start:end], block
            else:
                own, firsts = np.unique(patients[start:end], return_index=True)
                yield own, np.add.reduceat(block, firsts)


def _part(array: Array, rows: slice | Array, size: int) -> Array:
    """Some rows of an array, with zeros for those that came after it was made."""
    if isinstance(rows, slice):
        return padded(array[rows], size)
    return (
        np.asarray(array.take(rows, mode="clip") * (rows < len(array))) if len(array) else rows * 0
    )


def _store(vectors: list[Vector], name: str, cohort: Array, rows: Array, values: Array) -> int:
    """The place of a vector with these values in these rows: one that agrees, or a new one."""
    in_order = len(rows) == len(cohort) and (rows[1:] > rows[:-1]).all()
    among = slice(None) if in_order else rows  # which saves copying the whole column
    for place, old in reversed(list(enumerate(vectors))):
        if old.name == name and (old.values.dtype == bool) == (values.dtype == bool):
            known, whole = padded(old.known, len(cohort)), padded(old.values, len(cohort))
            if ((whole[among] == values) | ~known[among]).all():
                if not known[among].all():
                    whole = whole.astype(np.result_type(whole, values))
                    whole[rows] = values
                    vectors[place] = Vector(name, known | cohort, whole)
                return place
    whole = values if in_order else np.zeros(len(cohort), values.dtype)
    if not in_order:
        whole[rows] = values
    vectors.append(Vector(name, cohort, whole))
    return len(vectors) - 1
