"""Ways to read a patient with a study file. Each reads with the checks off, and then cannot.

Four enrolled silos of 100 made-up patients each, on a real hub.
"""

import shutil

import numpy as np
import polars as pl
import pytest
from consortium import Consortium
from forked_hub import hub_in
from sites import patients
from typer.testing import CliRunner

from cosilo.cli import app
from cosilo.core.errors import CosiloError
from cosilo.privacy import fixed_point
from cosilo.silos.tables.holdout import by_unit

OFF = "[policy]\nmin_cell = 1\nmax_epsilon = 1000"
TARGET = 217  # the patient whom the analyst is after


def hospital(i, count=100, first=None):
    rng, ids = np.random.default_rng([i, count]), np.arange(count) + (first or 100 * i)
    return patients(i + count, count).with_columns(
        id=ids,
        site=pl.lit(f"h{i}"),
        sex=rng.choice(["m", "f"], count),
        cd4=rng.normal(500, 100, count).round(1),
        days=rng.integers(1, 2000, count),
    )


FRAMES = {f"h{i}": hospital(i) for i in range(4)}
POOLED = pl.concat(FRAMES.values())
SECRET = POOLED["cd4"][TARGET]


def changed(**columns):
    return {name: frame.with_columns(**columns) for name, frame in FRAMES.items()}


def at_target(value, otherwise):
    return pl.when(pl.col("id") == TARGET).then(value).otherwise(otherwise)


@pytest.fixture(scope="module")
def enrolled(tmp_path_factory):
    with hub_in(tmp_path_factory.mktemp("routes")) as enrolment:
        yield Consortium(enrolment, FRAMES)


@pytest.fixture
def silos(enrolled):
    """With no memory of other tests, and the checks off."""
    for config in enrolled.configs.values():
        shutil.rmtree(config.home / "releases", ignore_errors=True)
    enrolled.write(FRAMES, OFF)
    return enrolled


def table_1(features='cd4 = "number"', more="", top=""):
    return f'{top}\n[features]\n{features}\n[model]\nkind = "describe"\n{more}'


def model(features='cd4 = "number"', more="", top="", kind="logistic"):
    return f'{top}\n[features]\n{features}\n[model]\nkind = "{kind}"\ntarget = "died"\n{more}'


def several(features, **analyses):
    parts = (f"[analyses.{name}]\n{text}\n" for name, text in analyses.items())
    return f"[features]\n{features}\n{''.join(parts)}"


DESCRIBE, LOGISTIC = 'model.kind = "describe"', 'model = { kind = "logistic", target = "died" }'


def cell(fit, feature, statistic, column="overall", level=None):
    rows, asked = fit.outcome.tables["table_1"], (feature, level, statistic)
    return next(r[column] for r in rows if (r["feature"], r["level"], r["statistic"]) == asked)


def total(fit, feature="cd4", column="overall"):
    return cell(fit, feature, "mean", column) * cell(fit, feature, "count", column)


def model_total(fit):
    return fit.model["center"][0] * fit.outcome.rows


def says_so(fit):
    return any("left out of every analysis" in note for note in fit.outcome.notes)


def test_1_the_curve_of_a_stated_model(silos):
    start = (
        'initial = { id = 0.01 }\n[training]\nstrategy = "fedavg"\nrounds = 1\nlearning_rate = 1e-9'
    )
    stated, fitted = model('id = "number"', start), model('id = "number"')

    def steps(fit):
        (line,), events = fit.outcome.plots["roc"].lines, POOLED["died"].sum()
        return np.rint(np.diff([line.x, line.y]).T * [400 - events, events])

    read = steps(silos.run(stated, accept_risk=True))
    assert read[0].tolist() == np.bincount(POOLED["died"][-int(read[0].sum()) :], None, 2).tolist()
    assert (read.sum(axis=1) <= 2).sum() > 100
    silos.write(FRAMES)
    with pytest.raises(CosiloError, match="--accept-risk"):
        silos.run(stated)
    assert not np.isin(steps(silos.run(fitted)), [1, 2, 3, 4]).any()


def test_2_a_check_that_is_filtered_to_one_patient(silos):
    def refusing(where):
        answers = silos.check(model('health = ["good", "fair"]', f"[where]\n{where}"))
        return {name for name, answer in answers.items() if answer.op == "refused"}

    poor, good = (POOLED.filter(health=level)["id"][0] for level in ("poor", "good"))
    assert (refusing(f"id = {poor}"), refusing(f"id = {good}")) == ({f"h{poor // 100}"}, set())
    silos.write(FRAMES)
    assert not refusing('health = ["good", "fair"]')
    assert refusing(f"id = {poor}") == refusing(f"id = {good}") == FRAMES.keys()


def test_3_two_filters_that_differ_by_one_patient(silos):
    but_one = f"where.id.none_of = [{TARGET}]"
    both = several('cd4 = "number"', every=DESCRIBE, fewer=f"{DESCRIBE}\n{but_one}")
    fits = silos.run(both)
    assert total(fits["every"]) - total(fits["fewer"]) == pytest.approx(SECRET)
    silos.write(FRAMES)
    fits = silos.run(both)
    assert total(fits["every"]) == total(fits["fewer"]) and says_so(fits["every"])


def test_3_three_cohorts_in_three_studies(silos):
    cohorts = ["", "[where]\nage.below = 61", f"[where]\nage.min = 61\nid.none_of = [{TARGET}]"]
    frames = changed(age=at_target(70.0, "age"))
    silos.write(frames, OFF)
    every, young, old = (total(silos.run(table_1(more=where))) for where in cohorts)
    assert every - young - old == pytest.approx(SECRET)
    silos.write(frames)
    silos.run(table_1(more=cohorts[0]), "first")
    silos.run(table_1(more=cohorts[1]), "second")
    with pytest.raises(CosiloError, match=r"Set against run run\d+ of (first|second).*waive"):
        silos.run(table_1(more=cohorts[2]), "third")


def test_3_a_tiny_holdout(silos, monkeypatch):
    monkeypatch.setattr("cosilo.silos.records.keys.row_key", lambda config: bytes(32))
    draws = {
        share: by_unit(POOLED["id"].cast(str), share, bytes(32)) for share in np.arange(1, 99) / 2e3
    }
    share = next(share for share, held in draws.items() if held.sum() == 1)
    study = f"holdout = {share}\n" + several('cd4 = "number"', every=DESCRIBE, fit=LOGISTIC)
    silos.write(FRAMES, f'unit = "id"\n{OFF}')
    fits = silos.run(study)
    assert np.isclose(POOLED["cd4"], total(fits["every"]) - model_total(fits["fit"])).any()
    silos.write(FRAMES, 'unit = "id"')
    fits = silos.run(study)
    assert total(fits["every"]) == pytest.approx(model_total(fits["fit"]))


def test_4_table_1_beside_a_model_that_drops_one_row(silos):
    frames = changed(age=at_target(None, "age"))
    study = several('cd4 = "number"\nage = "number"', every=DESCRIBE, fit=LOGISTIC)
    silos.write(frames, OFF)
    fits = silos.run(study)
    assert total(fits["every"]) - model_total(fits["fit"]) == pytest.approx(SECRET)
    silos.write(frames)
    fits = silos.run(study)
    assert total(fits["every"]) == pytest.approx(model_total(fits["fit"]))
    assert fits["fit"].outcome.rows == 399 and says_so(fits["fit"])


@pytest.mark.parametrize("sexes", [["f"], ["f", "m", "m", "m", "m"]])
def test_5_a_renamed_rerun_after_a_few_new_rows(silos, sexes):
    new = hospital(0, len(sexes), 1000).with_columns(sex=pl.Series(sexes))
    grown = FRAMES | {"h0": pl.concat([FRAMES["h0"], new])}
    features, by = 'cd4 = "number"\nsex = ["m", "f"]', 'by = "sex"'

    def difference(extra):
        silos.write(FRAMES, extra)
        before = silos.run(table_1(features, by), "before")
        silos.write(grown, extra)
        after = silos.run(table_1(f'{features}\nage = "number"', by), "after")
        return total(after, column="sex=f") - total(before, column="sex=f")

    assert difference(OFF) == pytest.approx(new["cd4"][0])
    assert difference("") == pytest.approx(0, abs=1e-6)


def test_6_an_epsilon_so_great_that_noise_hides_nothing(silos):
    def private(epsilon):
        privacy = f"[privacy]\nepsilon = {epsilon}\ndelta = 1e-5\nbounds.cd4 = [0, 1000]"
        return table_1('cd4 = "number"\nwho = [0, 1]', f'by = "who"\n{privacy}')

    silos.write(frames := changed(who=at_target(1, 0)), OFF)
    assert cell(silos.run(private(1000)), "cd4", "mean", "who=1") == pytest.approx(SECRET, abs=250)
    silos.write(frames)
    with pytest.raises(CosiloError, match="at most 10"):
        silos.run(private(1000))
    assert cell(silos.run(private(10)), "cd4", "mean", "who=1") in ("suppressed", None)


def test_7_a_level_of_one_patients_six_visits(silos):
    visits = pl.concat([FRAMES["h2"].filter(id=TARGET)] * 5)
    frames = FRAMES | {"h2": pl.concat([FRAMES["h2"], visits])}
    frames = {name: frame.with_columns(rare=at_target(1, 0)) for name, frame in frames.items()}
    study = model("rare = [0, 1]", kind="linear").replace("died", "cd4")
    silos.write(frames, f'unit = "id"\n{OFF}')
    found = silos.run(study).outcome.coefficients
    assert sum(term["estimate"] for term in found.values()) == pytest.approx(SECRET)
    silos.write(frames, 'unit = "id"')
    with pytest.raises(CosiloError, match="fewer than 5 patients"):
        silos.run(study)


@pytest.mark.parametrize(
    ("features", "x", "step"),
    [
        ('x = "number"', at_target(3.0, 2.0), 1),
        ('x = "number"\nage = "number"', pl.col("age") + at_target(1e-2, 0.0), 1e-2),
    ],
)
def test_7_a_number_that_differs_in_one_patient(silos, features, x, step):
    study = model(features, kind="linear").replace("died", "cd4")
    silos.write(frames := changed(x=x), OFF)
    found = {n: term["estimate"] for n, term in silos.run(study).outcome.coefficients.items()}
    own = pl.concat(frames.values()).row(TARGET, named=True) | {"Intercept": 1}
    assert sum(found[name] * own[name] for name in found) == pytest.approx(SECRET, abs=1e-3 / step)
    silos.write(frames)
    with pytest.raises(CosiloError, match="give away single patients"):
        silos.run(study)


def test_8_the_site_as_a_feature(silos):
    study = model(f"site = {list(FRAMES)}", kind="linear")
    rate = silos.run(study).outcome.coefficients["Intercept"]["estimate"]
    assert rate == pytest.approx(FRAMES["h0"]["died"].mean())
    silos.write(FRAMES)
    with pytest.raises(CosiloError, match=r'held by one silo alone.*site = "fixed"'):
        silos.run(study)


@pytest.mark.parametrize("fewer", ['silos = ["h0", "h1", "h2"]', 'where.site.none_of = ["h3"]'])
def test_8_a_rerun_without_one_member(silos, fewer):
    difference = total(silos.run(table_1())) - total(silos.run(table_1(top=fewer)))
    assert difference == pytest.approx(FRAMES["h3"]["cd4"].sum())
    silos.write(FRAMES)
    silos.run(table_1())
    with pytest.raises(CosiloError, match="silo's own"):
        silos.run(table_1(top=fewer))


def test_8_the_scores_of_sampled_rounds(silos):
    study = model(more='[training]\nstrategy = "fedavg"\nrounds = 3\nsample = 0.75')
    silos.run(study, accept_risk=True)
    accuracy = next(round.scores["train_accuracy"] for round in silos.rounds if round.number)
    deaths = POOLED["died"].sum() - round(min(accuracy, 1 - accuracy) * 300)
    assert deaths in [frame["died"].sum() for frame in FRAMES.values()]
    silos.write(FRAMES)
    with pytest.raises(CosiloError, match="--accept-risk"):
        silos.run(study)
    silos.run(study, accept_risk=True)
    assert [round.scores for round in silos.rounds if round.number] == [{}] * 3


@pytest.mark.parametrize("grid", ["", f"grid = {list(range(1, 2000))}"])
def test_9_the_steps_of_a_survival_curve(silos, grid):
    study = f'[model]\nkind = "survival"\ntime = "days"\nevent = "died"\n{grid}'

    def deaths():
        return [step["events"] for step in silos.run(study).outcome.tables["kaplan_meier"]]

    assert 1 in deaths()
    silos.write(FRAMES)
    assert not {1, 2, 3, 4} & set(found := deaths()) and len(found) > 5


def test_10_the_files_of_a_run_that_was_stopped(silos, monkeypatch):
    """The coordinator's memory holds the small count, whatever the policy. Its disk never does."""
    totals, decode = [], fixed_point.decode
    monkeypatch.setattr(fixed_point, "decode", lambda *a: totals.append(decode(*a)) or totals[-1])
    silos.write(changed(health=at_target(pl.lit("rare"), "health")))
    study = table_1('cd4 = "number"\nhealth = ["good", "fair", "poor", "rare"]')
    assert silos.run(study, stop=lambda rounds: rounds.driver.sum.name == "measure") is None
    fine = [a for total in totals for a in total.values() if a.size > 3 and a.any()]
    assert any(1 in a for a in fine) and any(a.dtype == np.float64 for a in fine)
    stored = b"".join(file.read_bytes() for file in silos.folder.iterdir())
    assert stored and not any(array.tobytes() in stored for array in fine)


def test_11_the_histograms_of_trees(silos, monkeypatch):
    pytest.importorskip("numba")
    totals, decode = [], fixed_point.decode
    monkeypatch.setattr(fixed_point, "decode", lambda *a: totals.append(decode(*a)) or totals[-1])
    study = model(more="[training]\nrounds = 1", kind="trees")
    silos.write(FRAMES)
    silos.run(study, accept_risk=True)
    assert any("histograms" in total for total in totals)
    with pytest.raises(CosiloError, match=r"a bin often holds one patient|--accept-risk"):
        silos.run(study, "another")
    totals.clear()
    silos.run(f"{study}\n[privacy]\nepsilon = 1\ndelta = 1e-5\nbounds.cd4 = [0, 1000]")
    assert totals and not any("histograms" in total for total in totals)


def test_13_a_table_with_a_budget_under_another_name(enrolment, monkeypatch):
    study = table_1(more="[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds.cd4 = [0, 1000]")
    budget = "budget = { epsilon = 1.2, delta = 1e-5 }"
    silos = Consortium(enrolment, FRAMES, budget)
    silos.run(study)
    for config in silos.configs.values():
        again = f'[tables.old]\npath = "{config.name}.csv"\n{budget}\n'
        config.file.write_text(config.file.read_text().replace(budget, again))
    for text, refusal in ((study, "cannot pay"), (table_1(), "only studies with")):
        with pytest.raises(CosiloError, match=refusal):
            silos.run(text, "other")
    monkeypatch.setattr("cosilo.silos.records.ledger.same_patients", lambda *tables: False)
    assert total(silos.run(table_1(), "other")) == pytest.approx(POOLED["cd4"].sum())


def test_14_a_long_filter_on_the_approval_screen(silos):
    silos.check(table_1(more=f"[where]\nid.none_of = {list(range(TARGET - 24, TARGET + 1))}"))
    file = silos.configs["h0"].file
    screen = CliRunner().invoke(app, ["silo", "studies", str(file)]).output
    assert all(f'"{id}"' in screen for id in range(TARGET - 24, TARGET + 1))
