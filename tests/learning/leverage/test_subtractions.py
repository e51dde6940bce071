"""Reading one patient through derived numbers, weights, sites, imputation and curves.

Each route gives the patient's value with the checks off, and does not under the default policy.
"""

from functools import partial

import numpy as np
import polars as pl
import pytest
from consortium import Archives, study_of

from cosilo.core.errors import CosiloError, DataError
from cosilo.learning.method.risks import risks
from cosilo.privacy.identity import Violation

TARGET = 151  # of the `MEETING`, the only one in arm 1
MEETING = [TARGET, 10, 20, 110, 120, 210, 220, 310, 320]
MEETS = f"(id IN {tuple(MEETING)})"
_rng, _id = np.random.default_rng(0), np.arange(400)
_cd4 = np.where(_id == TARGET, 853, _rng.normal(500, 150, 400).round())
TABLE = pl.DataFrame(
    {
        "id": _id,
        "arm": _id % 2,
        "age": _rng.integers(30, 90, 400),
        "ward": _rng.integers(0, 8, 400),
        "days": _rng.permutation(900)[:400] + 1,
        "died": _rng.integers(0, 2, 400) | (_id == TARGET),
        "cd4": _cd4,
        "cd8": (_cd4 + _rng.normal(0, 30, 400)).round(),
    }
).with_columns(cd8=pl.when(~pl.col("id").is_in(MEETING)).then("cd8"))
CD4 = TABLE["cd4"][TARGET]
ARM_BELOW = TABLE.group_by("arm").agg(pl.col("cd4").top_k(2).min()).sort("cd4")["arm"][0]


def hospitals(folder, table=TABLE):
    return Archives(folder, {f"h{i}": table[100 * i : 100 * (i + 1)] for i in range(4)})


def fitted(run, target="cd4", more="", top="", features="arm = [0, 1]"):
    model = f'model = {{ kind = "linear", target = "{target}", {more or "intercept = true"} }}'
    outcome = run(f"{top}\nfeatures = {{ {features} }}\n{model}").outcome
    return [row["estimate"] for row in outcome.coefficients.values()]


def decimals_of_a_groups_mean(run):
    study = f"""derive.x = "age + cd4 * {MEETS} / 10000"
        features = {{ x = "number", arm = [0, 1] }}
        model = {{ kind = "describe", by = "arm" }}"""
    (mean,) = (r["arm=1"] for r in run(study).outcome.tables["table_1"] if r["statistic"] == "mean")
    return mean * 200 % 1 * 10000, CD4


def an_outcome_that_is_zero_in_a_group(run):
    whole, rest = fitted(run), fitted(run, "y", top=f'derive.y = "cd4 * (NOT {MEETS})"')
    return 200 * (sum(whole) - sum(rest)), CD4


def an_outcome_with_a_kink(run, kink="ABS(cd4 - {})"):
    """Only the arm's highest value lies past it, beside several of the other arm."""
    *_, second, highest = TABLE.filter(arm=ARM_BELOW)["cd4"].sort()
    (plain, rise), (bent, more) = (
        fitted(run),
        fitted(run, "y", top=f'derive.y = "{kink.format(second)}"'),
    )
    return second + 100 * (plain + bent + ARM_BELOW * (rise + more) - second), highest


def decimals_of_a_weight(run):
    derive = f'derive.w = "1 + (ward < 4) + {MEETS} / 10000"'
    weight = 200.0001 + TABLE.filter(pl.col("ward") < 4, arm=1).height
    return sum(fitted(run, more='weights = "w"', top=derive)) * weight % 1 * 10000, CD4


def died_by_rmse(run, features, coefficients):
    """The model predicts the arm, and a half more for the target."""
    model = f'kind = "validate", family = "linear", target = "died", {coefficients}'
    rmse = run(f"{features}\nmodel = {{ {model} }}").outcome.metrics["rmse"]
    others = (TABLE["died"] != TABLE["arm"]).sum()
    return (2.25 - (400 * rmse**2 - others)) / 2, 1


def decimals_of_a_validated_feature(run):
    features = f'derive.x = "arm + (id = {TARGET}) / 2"\nfeatures.x = "number"'
    return died_by_rmse(run, features, "coefficients = { Intercept = 0, x = 1 }")


def decimals_of_a_validated_interaction(run):
    features = f'derive.b = "{MEETS}"\nfeatures = {{ arm = "number", b = "number" }}'
    coefficients = 'coefficients = { Intercept = 0, arm = 1, b = 0, "arm:b" = 0.5 }'
    return died_by_rmse(run, features, f'interactions = ["arm:b"], {coefficients}')


def a_silos_only_patient(run):
    top = "where.id.max = 300"
    (slope,), (base, rise) = fitted(run, more='site = "fixed"', top=top), fitted(run, top=top)
    return base * 151 - (base + rise - slope) * 150, TABLE["cd4"][300]


def the_one_imputed_patient_of_a_level(run):
    """Each fit passes through the arm's means, which gives the arm's sum of cd8."""
    mean, sums = sum(fitted(run)), []
    for more in ("imputations = 100", "ridge = 1e-12"):
        base, rise, slope = fitted(run, more=more, features='arm = [0, 1], cd8.missing = "impute"')
        sums.append(200 * (mean - base - rise) / slope)
    return sums[0] - sums[1] + TABLE["cd8"].mean(), pytest.approx(CD4, abs=30)


def a_pair_in_a_level_of_the_propensity(run):
    """Three others are in the level, and none of them is treated."""
    top = f'derive.b = "id IN ({TARGET}, 251, 10, 110, 310)"'
    more = 'treatment = "arm", propensity.features = ["b"]'
    weighted, plain = sum(fitted(run, more=more, top=top)), sum(fitted(run))
    pair, _ = np.linalg.solve([[5 / 2, 395 / 198], [1, 1]], [400 * weighted, 200 * plain])
    return pair, CD4 + TABLE["cd4"][251]


@pytest.mark.parametrize(
    "route",
    [
        decimals_of_a_groups_mean,
        an_outcome_that_is_zero_in_a_group,
        an_outcome_with_a_kink,
        partial(an_outcome_with_a_kink, kink="SQRT(POWER(cd4 - {}, 2))"),
        decimals_of_a_weight,
        decimals_of_a_validated_feature,
        decimals_of_a_validated_interaction,
        a_silos_only_patient,
        the_one_imputed_patient_of_a_level,
        a_pair_in_a_level_of_the_propensity,
    ],
)
def test_a_route_gives_the_value_only_with_the_checks_off(tmp_path, route):
    read, truth = route(partial(hospitals(tmp_path / "off").run, min_cell=1))
    assert round(read, 1) == truth
    try:
        read, _ = route(hospitals(tmp_path / "on").run)
    except CosiloError as error:
        assert "would give away" in str(error)
    else:
        assert round(read, 1) != truth


def test_a_lone_imputed_patient_stays_in_and_the_study_can_be_repeated(tmp_path):
    silos = hospitals(tmp_path)
    study = """features = { arm = [0, 1], cd8.missing = "impute" }
        model = { kind = "linear", target = "cd4" }"""
    first, again = (silos.run(study).outcome for _ in range(2))
    assert first.rows == 400
    assert first.coefficients == again.coefficients
    assert any("stands in for a few patients" in note for note in first.notes)


def test_two_levels_that_differ_by_one_imputed_patient(tmp_path):
    study = """derive.b = "id < {}"
        features = {{ b = [0, 1], cd8.missing = "impute" }}
        model = {{ kind = "linear", target = "cd4" }}"""
    (silos := hospitals(tmp_path)).run(study.format(130), fit=False)
    with pytest.raises(CosiloError, match="Set against run run0"):
        silos.run(study.format(170), fit=False)


@pytest.mark.parametrize("died", [0, 1])
def test_a_missing_weight_is_refused_whatever_the_filter(tmp_path, died):
    silos = hospitals(tmp_path, TABLE.with_columns(w=pl.when(pl.col("id") != TARGET).then("age")))
    with pytest.raises(DataError, match="'w' has a missing weight"):
        fitted(silos.run, more='weights = "w"', top=f"where.died = {died}")
    assert fitted(silos.run, more='weights = "w"', top=f"where = {{ died = {died}, w.min = 0 }}")


CURVE = 'model = { kind = "survival", time = "t", event = "e" }\nderive.e = "age > 0"\n'


def test_a_median_that_tells_whose_it_is_needs_consent(tmp_path):
    study = CURVE + 'derive.t = "10000 * id + cd4"'
    (group,) = hospitals(tmp_path).run(study, min_cell=1).outcome.tables["groups"]
    who, cd4 = divmod(int(group["median"]), 10000)
    assert TABLE["cd4"][who] == cd4
    assert "time" in risks(study_of(study))


@pytest.mark.parametrize(
    ("time", "is_risky"),
    [
        ("id - cd4", True),
        ("IF(cd4 > 500, id + 0.5, id)", True),
        ("DATE(start) + 10000 * id + cd4 - DATE(start)", True),
        ("LEAST(days, 730) / 365.25", False),
        ("IF(died, to_death, to_visit) / 12", False),
        ("DATEDIFF('day', start, COALESCE(DATE(death), DATE(seen))) / 365.25", False),
        ("LEAST(DATE(stop), DATE(start) + 730) - DATE(start)", False),
    ],
)
def test_which_times_could_hold_two_values(time, is_risky):
    assert ("time" in risks(study_of(f'{CURVE}derive.t = "{time}"'))) == is_risky


@pytest.fixture
def jointly_off(monkeypatch):
    """With `min_cell = 1`, any time can be shown. This keeps the steps, and drops their test."""

    def off():
        monkeypatch.setattr("cosilo.learning.leverage.ladders.OUTCOME_LIMIT", 2)

    return off


@pytest.mark.parametrize("weight", ["1 + (ward = 3) / 1000", "1 + (ward < 2) + (ward = 3) / 1000"])
def test_a_weighted_step_has_no_lone_weight(tmp_path, jointly_off, weight):
    def of_ward_3(folder):
        """In each step."""
        study = (
            CURVE.replace(" }", ', weights = "w" }') + f'derive.t = "days"\nderive.w = "{weight}"'
        )
        table = hospitals(folder).run(study).outcome.tables["kaplan_meier"]
        whole = TABLE.sql(f"SELECT SUM({weight.replace('1000', '1000.0')}) FROM self").item()
        steps = -np.diff([1, *(row["survival"] for row in table), 0]) * whole
        return np.rint(steps * 1000) % 1000

    tested = of_ward_3(tmp_path / "on")
    assert 1 not in tested and len(tested) > 10
    assert tested.sum() == (TABLE["ward"] == 3).sum()
    jointly_off()
    assert 1 in of_ward_3(tmp_path / "off")


DEATHS = TABLE.filter(died=1)["days"].sort()
BY_A_YEAR = int((DEATHS <= 365).sum())
PLAIN = 'model = { kind = "survival", time = "days", event = "died", grid = [365] }'


def by_day(day):
    derive = f'derive.x = "died AND days <= {day}"\nfeatures.x = [0, 1]\n'
    return derive + 'model.kind = "describe"'


def test_a_table_cannot_date_a_death_beside_an_earlier_curve(tmp_path):
    def deaths_between(silos, day, **policy):
        (step,) = silos.run(PLAIN, **policy).outcome.tables["kaplan_meier"]
        table = silos.run(by_day(day), **policy).outcome.tables["table_1"]
        return next(row["overall"] for row in table if row["level"] == "1") - step["events"]

    assert deaths_between(hospitals(tmp_path / "off"), DEATHS[BY_A_YEAR], min_cell=1) == 1
    with pytest.raises(CosiloError, match="earlier survival curves"):
        deaths_between(silos := hospitals(tmp_path / "on"), DEATHS[BY_A_YEAR])
    assert deaths_between(silos, 365) == 0


def test_a_curve_cannot_date_a_death_beside_an_earlier_table(tmp_path, jointly_off):
    def times(silos):
        silos.run(by_day(DEATHS[BY_A_YEAR]))
        return silos.run(PLAIN).outcome.plots["kaplan_meier"].lines[0].x

    tested = times(hospitals(tmp_path / "on"))
    assert 365 not in tested and len(tested) > 10
    jointly_off()
    assert 365 in times(hospitals(tmp_path / "off"))


def test_a_table_and_a_model_may_follow_a_curve(tmp_path):
    (silos := hospitals(tmp_path)).run(PLAIN.replace(" }", ', by = "arm" }\nfeatures.arm = [0, 1]'))
    features = 'features = { arm = [0, 1], age = "number", days = "number", died = [0, 1] }\n'
    for model in ('"describe", by = "arm"', '"cox", time = "days", event = "died"'):
        assert silos.run(f"{features}model = {{ kind = {model} }}").outcome.rows == 400


def test_a_silo_insists_on_the_test_against_its_curves(tmp_path, monkeypatch):
    (silos := hospitals(tmp_path)).run(PLAIN)
    monkeypatch.setattr("cosilo.learning.leverage.curves.ColumnAudit.run", lambda *_: iter(()))
    with pytest.raises(Violation, match="curves were left out"):
        silos.run(by_day(DEATHS[BY_A_YEAR]))
