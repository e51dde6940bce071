"""Whether some `columns` give a silo's own figures, as those `before` them did not."""

from typing import NamedTuple

import numpy as np

from ..method import Array
from .coordinates import SLACK, Coordinates
from .published import Role
from .spans import squares

_NEARLY = 0.8  # the share of a combination that is one silo's, under which it is well mixed
_ANY = 1e-9  # a leverage that is more than rounding error


class Isolated(NamedTuple):
    patients: Array
    total: Array  # of their rows, in the pooled coordinates


def _own_directions(z: Coordinates, columns: Array) -> Array:
    """A basis of the combinations that are zero in every other silo."""
    within = z.span(columns)
    values, vectors = np.linalg.eigh(within.T @ z.share @ within)
    return np.asarray(within @ vectors[:, values > 1 - SLACK])


def wholly(z: Coordinates, columns: Array, before: Array) -> Isolated | None:
    """Whom they add to this silo's own combinations, if those now cover most of a cohort."""
    now = _own_directions(z, columns)
    if not now.size or (then := _own_directions(z, before)).shape == now.shape:
        return None
    alone, added, total = [], [], np.zeros(len(now))
    for own, block in z.blocks():
        alone.append(own[(leverage := squares(block @ now)) > _ANY])
        added.append(own[new := leverage - squares(block @ then) > _ANY])
        total += block[new].sum(axis=0)
    covered = np.isin(z.memory.patients, np.concatenate(alone))
    if any(2 * covered[rows].sum() > len(rows) for _, rows in z.cohorts(z.summed)):
        return Isolated(np.concatenate(added), total)
    return None


def nearly(z: Coordinates, columns: Array, before: Array, min_cell: int) -> Isolated | None:
    """Its part of a cohort, if levels and cohorts give that with under `min_cell` other patients.

    With s others beside n of its own, they explain n / (n + s) of that part's squared length.
    """
    levels = z.layout.of([Role.LEVEL])
    for place, rows in z.cohorts(columns & levels):
        own = z.share @ z.columns[:, place]
        if (whole := own @ z.columns[:, place]) > _ANY:
            now, then = (np.sum((own @ z.span(c & levels)) ** 2) / whole for c in (columns, before))
            patients = np.unique(z.memory.patients[rows]) if now > _NEARLY else rows
            if now > max(_NEARLY, len(patients) / (len(patients) + min_cell - SLACK)) >= then:
                return Isolated(patients, own)
    return None
