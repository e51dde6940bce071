"""Whole studies with [derive]: equal to ready-made columns, and no way to aim at a patient."""

import json
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from consortium import Archives, study_of
from operators import Operator
from sites import patients, study_text

from cosilo.core.errors import CosiloError, DataError
from cosilo.learning.method.risks import risks
from cosilo.learning.model import Model
from cosilo.learning.plan import Plan, agreement_for, comparable
from cosilo.learning.predict import predict
from cosilo.made_up.table import made_up_table
from cosilo.silos.run.reading import read_rows
from cosilo.silos.tables import record_numbers
from cosilo.silos.tables.prediction import predict_file

TARGET = 217  # the patient whom the analyst is after


@pytest.fixture(autouse=True)
def id_stands_for_any_column_that_the_analyst_knows(monkeypatch):
    monkeypatch.setattr(record_numbers, "is_record_number", lambda _: False)


def hospital(i, count=100):
    rng = np.random.default_rng(i + 50)
    start = [date(2020, 1, 1) + timedelta(int(day)) for day in rng.integers(0, 700, count)]
    return (
        patients(i, count)
        .with_columns(
            id=np.arange(count) + 100 * i,
            cd4=rng.normal(500, 100, count).round(),
            stroke=rng.integers(0, 2, count),
            days=rng.integers(1, 900, count),
            start=pl.Series(start),
        )
        .with_columns(stop=pl.col("start") + pl.duration(days="days"))
    )


FRAMES = {f"h{i}": hospital(i) for i in range(4)}
POOLED = pl.concat(FRAMES.values())


def study(derive, features='x = "number"', model='kind = "describe"', top=""):
    return f"{top}\n[derive]\n{derive}\n[features]\n{features}\n[model]\n{model}\n"


PAPER = study(
    """log_dose = "ln(dose)"
    years = "DATEDIFF('day', start, stop) / 365.25"
    band = "CASE WHEN age < 55 THEN 'Young' WHEN age < 65 THEN 'Middle' ELSE 'Old' END"
    bad = "died OR (stroke AND health = 'poor')"
    long = "years >= 0.25"
    [inputs]
    health = ["good", "fair", "poor"]
    [where]
    long = true""",
    'log_dose = "number"\nyears = "number"\nband = ["Young", "Middle", "Old"]',
    'kind = "logistic"\ntarget = "bad"',
)


@pytest.fixture
def silos(tmp_path):
    return Archives(tmp_path, FRAMES)


def test_a_model_equals_statsmodels_and_predicts_raw_rows(silos, tmp_path):
    fit, frame = silos.run(PAPER), POOLED.to_pandas()
    frame["bad"] = 1 * (frame.died | (frame.stroke & (frame.health == "poor")))
    formula = "bad ~ np.log(dose) + I(days / 365.25) + age.between(55, 64.99) + age.ge(65)"
    pooled = smf.logit(formula, frame[frame.days >= 365.25 / 4]).fit(disp=0)
    estimates = sorted(row["estimate"] for row in fit.outcome.tables["coefficients"])
    assert estimates == pytest.approx(sorted(pooled.params), rel=1e-6)
    assert not risks(study_of(PAPER))
    model = Model.from_bytes(Model(silos.plan.methods["s"].analysis, fit.model).to_bytes())
    raw = POOLED.select("dose", "age", "start", "stop", years=0)
    raw.write_csv(tmp_path / "raw.csv")
    raw.write_parquet(tmp_path / "raw.parquet")
    raw.write_excel(tmp_path / "raw.xlsx")
    for found in (predict(model, raw), *(predict_file(model, f) for f in tmp_path.glob("raw.*"))):
        assert found["prediction"].to_numpy() == pytest.approx(pooled.predict(frame), rel=1e-6)


def test_a_derived_time_and_event_equal_ready_made_ones(tmp_path):
    derive = 't = "LEAST(stop - start, 730)"\ne = "IF(stop - start > 730, 0, died)"'
    dates = '\n[inputs]\nstart = "date"\nstop = "date"'
    cox = 'age = "number"', 'kind = "cox"\ntime = "t"\nevent = "e"'
    own = {"t": pl.col("days").clip(0, 730), "e": pl.col("died") * (pl.col("days") <= 730)}
    ready = Archives(tmp_path / "a", {n: f.with_columns(**own) for n, f in FRAMES.items()})
    derived = Archives(tmp_path / "b", FRAMES).run(study(derive + dates, *cox))
    assert derived.outcome.tables == ready.run(study("", *cox)).outcome.tables


def test_made_up_inputs_let_the_study_run(tmp_path):
    parsed = study_of(PAPER)
    methods = list(Plan(parsed, agreement_for(parsed, 4, 3, 5)).methods.values())
    table = made_up_table(parsed, methods, 4)
    assert set(table.columns) == {"dose", "start", "stop", "age", "died", "stroke", "health"}
    fit = Archives(tmp_path, {f"m{i}": table[i:1200:4] for i in range(4)}).run(PAPER)
    assert fit.outcome.rows > 300


@pytest.mark.parametrize("model", ['kind = "describe"', 'kind = "logistic"\ntarget = "died"'])
@pytest.mark.parametrize("gaps", [[5], [5, *range(110, 130), 205, 206, 305]], ids=["one", "many"])
def test_missing_inputs_single_out_no_more_than_in_a_ready_made_column(tmp_path, gaps, model):
    frames = {
        n: f.with_columns(age=pl.when(~pl.col("id").is_in(gaps)).then("age"))
        for n, f in FRAMES.items()
    }
    ready = {n: f.with_columns(x=pl.col("cd4") - pl.col("age")) for n, f in frames.items()}
    rest = "x = { missing = 'impute' }" if "target" in model else 'x = "number"', model
    derived = Archives(tmp_path / "a", frames).run(study('x = "cd4 - age"', *rest))
    assert (
        derived.outcome.tables
        == Archives(tmp_path / "b", ready).run(study("", *rest)).outcome.tables
    )


def test_undefined_values_are_counted_in_the_flow(silos):
    fit = silos.run(study('x = "ln(age - 50)"', model='kind = "logistic"\ntarget = "died"'))
    assert fit.outcome.dropped == (POOLED["age"] <= 50).sum()


def test_the_split_and_the_memory_go_by_the_inputs(silos):
    held = []
    for text in ("ln(dose)", "sqrt(dose)"):
        silos.run(
            study(f'x = "{text}"', model='kind = "linear"\ntarget = "age"', top="holdout = 0.3")
        )
        held.append((rows := silos.rows["h0"]["s"]).test["__row__"].to_list())
        assert rows.table.words.keys() == {"dose", "age"}
    assert held[0] == held[1] != []


def test_a_champion_derives_its_own_columns(silos):
    def logistic(x, y="died"):
        derive, model = f'x = "{x}"\ny = "{y}"', 'kind = "logistic"\ntarget = "y"'
        return study(derive, model=model, top="holdout = 0.3")

    fit = silos.run(logistic("ln(dose)"))
    champion = Model(silos.plan.methods["s"].analysis, fit.model)
    plan = Plan(study_of(logistic("age / 10")), silos.plan.agreed, {"s": champion})
    rows = read_rows(silos.configs["h0"], plan)["s"]
    raw = FRAMES["h0"][rows.champion["__row__"]]
    assert rows.champion["x"].to_numpy() == pytest.approx(np.log(raw["dose"].to_numpy()))
    assert rows.shared_test()["x"].to_numpy() == pytest.approx(raw["age"].to_numpy() / 10)
    other = Plan(study_of(logistic("ln(dose)", "died OR stroke")), plan.agreed)
    assert not comparable(champion, other.methods["s"])


def test_a_study_without_it_is_stored_as_before():
    plain = study_of(study("", 'age = "number"'))
    stored = json.loads(Model(plain.parts()["s"], {}).analysis.model_dump_json())
    assert not {"derive", "inputs"} & {*stored, *json.loads(plain.model_dump_json())}


def test_the_rules_for_columns_hold_for_inputs(tmp_path):
    text = study('x = "id + 1"', 'x = { missing = "drop" }')
    with pytest.raises(DataError, match="'id' tells whose a row is"):
        Archives(tmp_path, FRAMES, 'unit = "id"').run(text)
    with pytest.raises(DataError, match="'id' is not in the table"):
        Archives(tmp_path, FRAMES, 'private = ["id"]').run(text)
    with pytest.raises(DataError, match="'id' is empty in every row"):
        Archives(tmp_path, {n: f.with_columns(id=None) for n, f in FRAMES.items()}).run(text)
    assert Plan(study_of(text), agreement_for(study_of(text), 4, 3, 5)).columns() == ["id"]


def test_a_protocol_allows_its_own_expressions_alone(tmp_path):
    protocol = (
        '[protocol]\nname = "p"\ncolumns = ["dose", "died"]\nkinds = ["logistic"]\nruns = 6\n'
        'expires = 2200-01-01\nderive = { x = "ln(dose)", z = "noise" }'
    )

    def within(derive="", name="x"):
        return study_text("s", features=f'{derive}\n[features]\n{name} = "number"\n', more=protocol)

    operator = Operator(tmp_path)
    assert operator.hears(within()) is False
    assert 'may derive x = "ln(dose)"' in operator.types("approve", "p", "--yes")
    assert operator.hears(within('[derive]\nx = "ln(dose)"')) is True
    assert "'x', as it is written, is outside" in operator.hears(within('[derive]\nx = "dose"'))
    assert "'noise' is outside" in operator.hears(within(name="z"))


AIM = f"id = {TARGET}"
CD4, LEVEL = 'x = "number"\ncd4 = "number"', "x = [0, 1]"


@pytest.mark.parametrize(
    ("text", "features"),
    [
        (f"CASE WHEN {AIM} THEN cd4 ELSE 0 END", 'x = "number"'),
        (f"cd4 + 1e-13 * IF({AIM}, cd4, 0)", CD4),
        (f"cd4 * ({AIM}) + 1e14", 'x = "number"'),
        (f"FLOOR(age) + cd4 * ({AIM}) / 1000", 'x = "number"'),
        (f"1000 * days + (id >= {TARGET}) * cd4 - (id > {TARGET}) * cd4", 'x = "number"'),
        (f"IF(id >= {TARGET}, IF(id <= {TARGET}, cd4, 1000 * days), 3000 * days)", 'x = "number"'),
        (f"1000 * days + cd4 / (1e6 * ABS(id - {TARGET}) + 1)", 'x = "number"'),
        (f"IF(id < {TARGET}, 0, IF(id > {TARGET}, 1e4, cd4))", 'x = "number"'),
        (f"stroke OR ({AIM} AND cd4 > 0)", LEVEL),
    ],
    ids=[
        "alone",
        "faint",
        "shifted",
        "decimals",
        "thresholds",
        "nested",
        "smooth",
        "median",
        "level",
    ],
)
def test_a_patient_whom_an_expression_aims_at_is_in_no_result(silos, text, features):
    features += '\nstroke = "number"'
    assert not left_in(silos, study(f'x = "{text}"', features))


def left_in(silos, text):
    try:
        silos.run(text)
    except CosiloError as error:
        assert "single patients" in str(error) or "min_cell" in str(error)
        return False
    return TARGET - 200 in silos.rows["h2"]["s"].train["__row__"]


def test_the_decimals_would_have_told(silos):
    text = study(f'x = "FLOOR(age) + cd4 * ({AIM}) / 1000"')
    table = silos.run(text, min_cell=1).outcome.tables["table_1"]
    (mean,) = (list(row.values())[3] for row in table if row["statistic"] == "mean")
    assert round(mean * 400 % 1 * 1000) == POOLED["cd4"][TARGET]


@pytest.mark.parametrize(
    "time",
    [
        f"IF({AIM} AND cd4 > 0, 1, days)",
        f"COALESCE(DATE(stop) + 0 / (id - {TARGET}), start) - DATE(start)",
        f"days * CEIL(ABS(id - {TARGET}) / 1000)",
        f"LEAST(DATE(stop), DATE(start) + 1000 * ABS(id - {TARGET})) - DATE(start)",
    ],
    ids=range(4),
)
def test_a_time_that_differs_in_one_patient(silos, time):
    curve = 'kind = "survival"\ntime = "t"\nevent = "died"'
    assert not left_in(silos, study(f't = "{time}"', "", curve))


@pytest.mark.parametrize(("secret", "read"), [("cd4", '"number"'), ("cd4 > 0", "[0, 1]")])
def test_two_large_groups_that_meet_in_one_patient(silos, secret, read):
    derive = f'''y = "id BETWEEN 90 AND {TARGET}"
    x = "IF(id BETWEEN {TARGET} AND 330, {secret}, 0)"'''
    assert not left_in(silos, study(derive, f"x = {read}", 'kind = "linear"\ntarget = "y"'))


def test_a_filter_that_differs_in_one_patient(silos):
    assert left_in(silos, study("", 'cd4 = "number"'))
    with pytest.raises(CosiloError, match="single patients"):
        silos.run(study(f'keep = "NOT {AIM}"\n[where]\nkeep = true', 'cd4 = "number"'))


@pytest.mark.parametrize(
    ("text", "is_risky"),
    [
        ("POWER(2, id) * died", True),
        ("cd4 * EXP(-id)", True),
        ("POWER(id, 12)", True),
        ("POWER(cd4 * died + 1, 1e-11)", True),
        ("cd4 * IF(age > 80, 1, 1000) * IF(dose > 6, 1, 1000)", True),
        ("cd4 * (died + 1000) * (stroke + 1000)", True),
        ("days * (id * 1e-7 * 1e-7) / id * 1e14", True),
        ("weight / POWER(height / 100, 2)", False),
        ("POWER(age - 60, 3)", False),
        ("(after - before) / before * 100", False),
        ("2 * stroke + (age >= 75) + ln(crp + 1)", False),
        ("DATEDIFF('day', start, COALESCE(death, seen)) / 365.25", False),
    ],
)
def test_a_product_that_could_pack_several_sums_needs_consent_or_noise(text, is_risky):
    assert ("derive" in risks(study_of(study(f'x = "{text}"')))) == is_risky
    noise = "[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds = { x = [0, 1] }"
    assert not risks(study_of(study(f'x = "{text}"') + noise))


@pytest.mark.parametrize(
    ("derive", "features", "model"),
    [
        (f'x = "IF({AIM}, -cd4, days)"', "", 'kind = "survival"\ntime = "x"\nevent = "died"'),
        (f'x = "IF({AIM}, cd4, FLOOR(dose / 99))"', LEVEL, 'kind = "describe"'),
        (f'x = "1 / (id - {TARGET})"', 'x = "number"', 'kind = "describe"'),
        (f'x = "IF({AIM}, cd4, NULL)"', 'x = "number"', 'kind = "linear"\ntarget = "age"'),
        (
            f'x = "IF({AIM}, cd4, NULL)"\n[where]\nx = {{ min = 1 }}',
            'age = "number"',
            'kind = "describe"',
        ),
    ],
    ids=["negative", "undeclared", "infinite", "empty", "filter"],
)
def test_no_derived_value_makes_a_silo_refuse(silos, derive, features, model):
    parsed = study_of(study(derive, features, model))
    plan = Plan(parsed, agreement_for(parsed, 4, 3, 5))
    assert [read_rows(c, plan)["s"].in_table for c in silos.configs.values()] == [100] * 4


def test_a_bad_input_is_a_fault_whatever_the_expression_picks_but_not_under_privacy(tmp_path):
    bad = FRAMES["h0"].with_columns(cd4=pl.when(id=7).then(pl.lit("?")).otherwise("cd4"))
    config = Archives(tmp_path, {"h0": bad}).configs["h0"]
    text = study('x = "IF(id = 8, cd4, 1)"')
    noisy = study_of(text + "[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds = { x = [0, 1] }")
    agreed = agreement_for(noisy, 4, 3, 5)
    assert read_rows(config, Plan(noisy, agreed))["s"].train.height == 100
    with pytest.raises(DataError, match="'cd4' has a cell that is not a number"):
        read_rows(config, Plan(study_of(text), agreed))
