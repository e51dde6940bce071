import numpy as np
import polars as pl
import pytest
from federation import method_of, rows_of
from private_cases import people, skewed, skewed_method, study

from cosilo.learning.driver import fit_here

FEATURES = """[features]
age = "number"
visits = "number"
smoker = "number"
band = ["x", "y", "z"]
ward = ["a", "b", "c"]
"""


def described(frames, stated, model='kind = "describe"\nby = "ward"', features=FEATURES):
    made = method_of(study(model, stated, features=features))
    result, _ = fit_here(made, rows_of(made, frames))
    table = result.outcome.tables["table_1"]
    return {(row["feature"], row["level"], row["statistic"]): row for row in table}


@pytest.mark.parametrize(("stated", "slack"), [(1, 0.2), (100, 0.02)])
def test_the_table_is_near_the_pooled_one(stated, slack):
    holes = pl.when(pl.col("days") > 60).then(pl.col("age"))
    frames = [people(3000, i).with_columns(holes) for i in range(3)]
    table, pooled = described(frames, stated), pl.concat(frames)
    for name, rows in {"overall": pooled, "ward=a": pooled.filter(ward="a")}.items():
        counts = {
            (None, None, "rows"): rows.height,
            ("band", "y", "count"): (rows["band"] == "y").sum(),
            ("smoker", "1", "count"): rows["smoker"].sum(),
            ("age", "(missing)", "count"): rows["age"].null_count(),
        }
        for key, count in counts.items():
            assert table[key][name] == pytest.approx(count, abs=500 * slack)
        for column in ("age", "visits"):
            values = rows[column].drop_nulls().to_numpy()
            true = {"mean": values.mean(), "sd": values.std()}
            if column == "age":
                true |= {"q1": np.quantile(values, 0.25), "median": np.median(values)}
            for statistic, value in true.items():
                found = table[column, None, statistic][name]
                assert found == pytest.approx(value, abs=slack * values.std())


def test_a_proportion_is_not_taken_for_a_yes_or_no():
    frames = [people(1000, i).with_columns(smoker=pl.col("days") / 400) for i in range(3)]
    table = described(frames, 2, 'kind = "describe"')
    assert table["smoker", None, "mean"]["overall"] == pytest.approx(197.5 / 400, abs=0.03)


def test_a_mean_that_noise_swamps_is_left_empty():
    table = described([people(3, i) for i in range(3)], 0.1)
    assert table["age", None, "mean"]["overall"] is None


def test_levels_alone_need_no_bounds():
    frames = [people(1000, i) for i in range(3)]
    table = described(frames, 1, 'kind = "describe"', '[features]\nward = ["a", "b", "c"]\n')
    assert table["ward", "a", "percent"]["overall"] == pytest.approx(50, abs=3)


def test_a_skewed_number_keeps_its_mean_and_quartiles():
    frames, features = [skewed(1500, i) for i in range(3)], '[features]\ncost = "number"\n'
    made, costs = (
        skewed_method('kind = "describe"', 2, features=features),
        pl.concat(frames)["cost"],
    )
    runs = [fit_here(made, rows_of(made, frames))[0].outcome.tables["table_1"] for _ in range(10)]
    true = {"mean": costs.mean(), "q1": costs.quantile(0.25), "median": costs.median()}
    for statistic, value in true.items():
        found = [row["overall"] for run in runs for row in run if row["statistic"] == statistic]
        assert np.mean(found) == pytest.approx(value, rel=0.07)


@pytest.mark.parametrize("few", [1, 2])
def test_a_group_of_one_or_two_is_never_shown_at_the_greatest_epsilon(few):
    first = pl.int_range(pl.len()) < few
    frames = [people(100, i).with_columns(ward=pl.lit("ab"[i % 2]), visits=None) for i in range(3)]
    frames[0] = frames[0].with_columns(
        ward=pl.when(first).then(pl.lit("c")).otherwise("ward"), visits=pl.when(first).then(7)
    )
    features = '[features]\nvisits = "number"\nband = ["x", "y", "z"]\nward = ["a", "b", "c"]\n'
    for _ in range(20):
        table = described(frames, 10, features=features)
        assert {row["ward=c"] for row in table.values()} <= {"suppressed", None}
        assert table["visits", None, "mean"]["overall"] in ("suppressed", None)
        assert table[None, None, "rows"]["ward=b"] == pytest.approx(100, abs=8)
        counts = [row["overall"] for key, row in table.items() if key[2] == "count"]
        assert {1, 2, 3, 4}.isdisjoint(counts)
