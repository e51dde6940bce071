"""A column that numbers the rows gives each patient a known weight in a result's digits."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest
from consortium import Archives

from cosilo.core.errors import DataError
from cosilo.silos.tables.record_numbers import is_record_number

DIED = np.random.default_rng(0).integers(0, 2, 400)
TABLE = pl.DataFrame({"id": np.arange(1, 401), "died": DIED})
CURVE = 'model = { kind = "survival", time = "id", event = "died", grid = [16] }'
LINEAR = 'model = { kind = "linear", target = "died" }\n'


def hospitals(folder):
    return Archives(folder, {f"h{i}": TABLE[i::4] for i in range(4)})


def test_with_the_checks_off_one_step_of_a_curve_gives_sixteen_outcomes(tmp_path):
    step = hospitals(tmp_path).run(CURVE, min_cell=1).outcome.tables["kaplan_meier"][-1]
    kept = 1 - 1 / (400 - np.arange(16))
    ways = combinations(range(16), DIED[:16].sum())
    (found,) = (way for way in ways if abs(kept[[*way]].prod() - step["survival"]) < 1e-15)
    assert [*found] == [*np.flatnonzero(DIED[:16])]


@pytest.mark.parametrize(
    "study",
    [
        CURVE,
        CURVE.replace('"id"', '"t"') + '\nderive.t = "id + 1"',
        LINEAR + 'features.x = "number"\nderive.x = "ln(id)"\nwhere.id.max = 20',
        LINEAR + "features.id.knots = [5, 10, 15]",
    ],
)
def test_it_is_refused_as_a_time_in_a_formula_and_with_knots(tmp_path, study):
    with pytest.raises(DataError, match="'id' numbers the rows"):
        hospitals(tmp_path).run(study)


def test_it_can_still_pick_a_group(tmp_path):
    study = LINEAR + 'features.x = "number"\nderive.x = "CASE WHEN id > 200 THEN 1 ELSE 0 END"'
    found = hospitals(tmp_path).run(study).outcome.coefficients["x"]["estimate"]
    assert found == pytest.approx(DIED[200:].mean() - DIED[:200].mean())


def test_a_stray_number_does_not_hide_one():
    assert is_record_number(np.array([*range(100), 999_999.0]))


def test_measurements_are_never_taken_for_one():
    rng = np.random.default_rng(0)
    for _ in range(3000):
        count, span = rng.integers(1, 300), 10 ** rng.uniform(0, 5)
        assert not is_record_number(np.ceil(rng.uniform(0, span, count)))
