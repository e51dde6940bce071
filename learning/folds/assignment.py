"""Which fold each patient is in. It follows from the silo's own key, which no analyst has."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ..cells.columns import UNIT, exactly
from ..method import Array, Rows


def dealt(rows: Rows, classes: Sequence[str], folds: int) -> Array:
    """Each training row's fold. Patients are shuffled, and dealt out one outcome class after
    another, so that the folds have equal shares of each."""
    extremes = [exactly(name).max().alias(f"class {i}") for i, name in enumerate(classes)]
    patients = rows.train.group_by(UNIT).agg(extremes).sort(UNIT)
    rng, strata = np.random.default_rng(rows.fold_key), patients.select(pl.exclude(UNIT))
    places = np.lexsort([rng.random(patients.height), *map(np.asarray, strata)]).argsort()
    own = patients[UNIT].to_numpy().searchsorted(rows.train[UNIT].to_numpy())
    return np.asarray((places + rng.integers(folds))[own] % folds)
