import numpy as np
import pytest
from federation import fit, method_of, rows_of, sums_of
from lifelines.datasets import load_lung
from pooled import FEATURES, patients, sites
from scipy.optimize import linprog

from cosilo.core.errors import CosiloError
from cosilo.core.results import SUPPRESSED
from cosilo.learning.disclosure.suppression import suppressed
from cosilo.learning.driver import Driver
from cosilo.learning.method.agreement import Agreement

DATA = patients()
LUNG = (
    load_lung().dropna(subset="inst").astype({"ph.ecog": "Int64"}).rename(columns={"inst": "site"})
)
LUNG_FEATURES = 'features = { age = "number", "ph.ecog" = [0, 1, 2, 3], sex = [1, 2] }\n'


def describe(data, features=FEATURES, by=None, **terms):
    """The table, by feature, level and statistic and then by column."""
    toml = f'{features}[model]\nkind = "describe"\n' + (f'by = "{by}"' if by else "")
    table = fit(toml, sites(data), **terms)[2].tables["table_1"]
    return {tuple(row.pop(key) for key in ("feature", "level", "statistic")): row for row in table}


def quartiles(table, feature, group="overall"):
    return [table[feature, None, name][group] for name in ("q1", "median", "q3")]


def exact_quartiles(values):
    return np.quantile(values, [0.25, 0.5, 0.75], method="inverted_cdf")


def test_matches_pandas_by_group_and_overall():
    data = DATA.assign(age=DATA.age.round().mask(DATA.index % 10 == 0) + 1e6)
    table = describe(data, FEATURES.replace("dose", "event"), "arm")
    for name, rows in {"overall": data, "arm=b": data[data.arm == "b"]}.items():
        assert table[None, None, "rows"][name] == len(rows)
        assert table["age", "(missing)", "count"][name] == rows.age.isna().sum()
        assert table["age", None, "mean"][name] == pytest.approx(rows.age.mean(), rel=1e-12)
        assert table["age", None, "sd"][name] == pytest.approx(rows.age.std(), rel=1e-9)
        assert quartiles(table, "age", name) == exact_quartiles(rows.age.dropna()).tolist()
        assert table["event", "1", "count"][name] == rows.event.sum()
        assert table["event", "1", "percent"][name] == pytest.approx(100 * rows.event.mean())


@pytest.mark.parametrize(
    "values",
    [
        DATA.age,
        DATA.age * 1e-7,
        -DATA.age * 1e9,
        np.exp(DATA.age / 3),
        DATA.dose.round(1),
        DATA.site,
    ],
)
def test_quartiles_are_within_a_few_rows_of_the_pooled_ones(values):
    found = quartiles(describe(DATA.assign(age=values)), "age")
    ordered = np.sort(values)
    for quartile, rank in zip(found, (225, 450, 675), strict=True):
        assert ordered[rank - 6] <= quartile <= ordered[rank + 4]


def test_quartiles_on_a_stated_grid_are_rounded_to_it_and_none_beyond_it():
    found = quartiles(describe(DATA, "features.age.grid = [0, 45, 50, 55]\n"), "age")
    assert found[:2] == pytest.approx(DATA.age.quantile([0.25, 0.5]).tolist(), abs=2.25)
    assert np.isin(found[:2], [*np.arange(10) * 4.5, *np.arange(45, 55, 0.5)]).all()
    assert found[2] is None


def test_a_constant_column():
    table = describe(DATA.assign(age=0.7))
    assert table["age", None, "sd"]["overall"] == 0
    assert quartiles(table, "age") == pytest.approx([0.7] * 3)


@pytest.mark.parametrize("by", [None, "sex"])
def test_the_one_patient_with_ecog_3_is_hidden_with_a_neighbour(by):
    table = describe(LUNG, LUNG_FEATURES, by)
    counts = [table["ph.ecog", level, "count"]["overall"] for level in [*"0123", "(missing)"]]
    assert counts == [63, 113, SUPPRESSED, SUPPRESSED, SUPPRESSED]
    assert table["ph.ecog", "3", "percent"]["overall"] == SUPPRESSED


def test_a_small_group_is_merged_before_its_values_are_summed(monkeypatch):
    advance, totals = Driver.advance, []
    monkeypatch.setattr(Driver, "advance", lambda driver, t: totals.append(t) or advance(driver, t))
    table = describe(LUNG, LUNG_FEATURES, "ph.ecog")
    ages = LUNG.groupby(LUNG["ph.ecog"].clip(upper=2)).age
    means = table["age", None, "mean"]
    assert list(means) == ["overall", "ph.ecog=0", "ph.ecog=1", "ph.ecog=2 or 3"]
    assert list(means.values())[1:] == pytest.approx(ages.mean().tolist())
    first = next(total["0.sums"] for total in totals if "0.sums" in total)
    assert first.tolist() == [*ages.sum(), ages.sum().sum()]


def test_a_mean_of_few_values_is_withheld_with_another_groups():
    few = (DATA.arm == "c") & (DATA.index > DATA.index[DATA.arm == "c"][2])
    toml = f'{FEATURES}[model]\nkind = "describe"\nby = "arm"'
    method = method_of(toml)
    sums = sums_of(method, rows_of(method, sites(DATA.assign(age=DATA.age.mask(few)))))
    total = next(made.total["0.sums"] for made in sums if made.sum.name == "measure")
    assert (total != 0).tolist() == [True, False, False, True]
    means = describe(DATA.assign(age=DATA.age.mask(few)), by="arm")["age", None, "mean"]
    assert [value == SUPPRESSED for value in means.values()] == [False, False, True, True]


def test_a_mean_does_not_show_its_hidden_divisor():
    ages = DATA.age.round().mask(DATA.index < 2)
    table = describe(DATA.assign(age=ages))
    assert table["age", None, "count"]["overall"] == SUPPRESSED
    assert table["age", None, "mean"]["overall"] == round(ages.mean(), 1)


def test_a_mean_does_not_count_a_rare_second_value():
    table = describe(DATA.assign(age=1.0 + (DATA.index < 2), dose=1.0 * (DATA.index < 2)))
    assert table["age", None, "mean"]["overall"] == SUPPRESSED
    assert table["dose", "1", "count"]["overall"] == SUPPRESSED


def test_nothing_that_one_silo_alone_holds_is_shown():
    data = DATA.assign(age=DATA.age.where(DATA.site == 0))
    table = describe(data, FEATURES + "", "arm")
    assert {v for key, row in table.items() if key[0] == "age" for v in row.values()} == {
        SUPPRESSED
    }
    by_site = describe(DATA, 'features = { age = "number", site = [0, 1, 2] }\n', "site")
    assert by_site[None, None, "rows"] == {"overall": len(DATA)}


@pytest.mark.parametrize("seed", range(60))
def test_linear_programming_cannot_narrow_down_a_small_cell(seed):
    rng = np.random.default_rng(seed)
    counts = rng.choice([0, 0, 1, 2, 4, 5, 6, 40, 90], (rng.integers(2, 6), rng.integers(1, 5)))
    counts[0] += 5 * (counts.sum(axis=0) < 5)
    hidden = suppressed(counts, counts.sum(axis=1), Agreement(3, 3)).ravel()
    levels, groups = counts.shape
    cells = np.kron(np.eye(levels), np.vstack([np.eye(groups), np.ones(groups)]))
    shown = np.vstack([cells[~hidden], np.tile(np.eye(groups), levels)])
    for cell, hide in zip(cells, hidden, strict=True):
        if 0 < cell @ counts.ravel() < 5:
            low, high = (
                sign * linprog(sign * cell, A_eq=shown, b_eq=shown @ counts.ravel()).fun
                for sign in (1, -1)
            )
            assert hide and high - low >= 5 - 1e-6


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('by = "arn"', "did you mean 'arm'"),
        ('by = "age"', "must list at most 50 levels"),
        ("[training]\nrounds = 3", "rounds means nothing to this kind"),
    ],
)
def test_settings_that_cannot_work_are_refused(more, message):
    with pytest.raises(CosiloError, match=message):
        fit(f'{FEATURES}[model]\nkind = "describe"\n{more}', sites(DATA))
