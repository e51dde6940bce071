"""The final model's further scores against outside answers, and what they must not show."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from federation import fit, method_of, recorded, rows_of, typed
from scipy.special import logit
from sklearn import metrics

from cosilo.learning.evaluation.cuts import counted, cuts_of, middles
from cosilo.learning.evaluation.steps import in_steps
from cosilo.learning.evaluation.thresholds import at_thresholds, average_precision, spread

MODEL = '[features]\nx = "number"\n[model]\nkind = "{}"\ntarget = "y"\n{}'
LOGISTIC = MODEL.format("logistic", "")
# The log odds are x itself.
STATED = MODEL.format(
    "logistic",
    "standardize = false\ninitial = { x = 1.0, Intercept = 0.0 }\n"
    '[training]\nstrategy = "fedavg"\nrounds = 1\nlearning_rate = 1e-300',
)
FEW = "[training]\nrounds = 4"


def patients(size, seed=0, slope=1.0, shift=-1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=size)
    return pl.DataFrame({"x": x, "y": slope * x + shift + rng.logistic(size=size) > 0})


def dealt(frame):
    return [frame[i::3] for i in range(3)]


def held_out(study, train, test, **terms):
    """The outcome, and the model's predictions for the held-out rows."""
    method, result, outcome = fit(study, dealt(train), dealt(test), **terms)
    return outcome, method.predict(result.model, typed(method, test))


@pytest.mark.parametrize(("kind", "more"), [("logistic", ""), ("trees", FEW), ("mlp", FEW)])
def test_risks_are_scored_as_statsmodels_and_scikit_learn_do(kind, more):
    test = patients(3000, 1, slope=0.7, shift=-0.6)
    outcome, predicted = held_out(MODEL.format(kind, more), patients(900), test)
    y, risks, found = test["y"].to_numpy() * 1, predicted["prediction"].to_numpy(), outcome.metrics
    slope = sm.Logit(y, sm.add_constant(logit(risks))).fit(disp=0)
    level = sm.Logit(y, np.ones(len(y)), offset=logit(risks)).fit(disp=0)
    assert found["test_calibration_slope"] == pytest.approx(slope.params[1], abs=slope.bse[1] / 50)
    assert found["test_calibration_intercept"] == pytest.approx(level.params[0], abs=1e-3)
    assert found["test_brier"] == pytest.approx(metrics.brier_score_loss(y, risks), abs=1e-4)
    assert found["test_auprc"] == pytest.approx(metrics.average_precision_score(y, risks), abs=3e-3)
    assert found["test_sensitivity"] == pytest.approx(np.mean(risks[y == 1] > 0.5), abs=0.01)
    assert found["test_specificity"] == pytest.approx(np.mean(risks[y == 0] <= 0.5), abs=0.01)
    model, everyone, _ = outcome.plots["decision_curve"].lines
    for line, treated in ((model, risks), (everyone, 1)):
        benefit = [np.mean((treated > t) * (y - (1 - y) * t / (1 - t))) for t in line.x[:60]]
        assert line.y[:60] == pytest.approx(benefit, abs=0.006)


@pytest.mark.parametrize(
    ("digits", "expected"), [(9, (0.718954, 0.828810)), (0, (0.697798, 0.807111))]
)
def test_the_interval_is_procs(digits, expected):
    """In R: `pROC::ci.auc(y, x, direction = "<")`."""
    frame = patients(300).with_columns(pl.col("x").round(digits))
    found = fit(LOGISTIC, dealt(frame))[2].metrics
    limits = found["train_auroc_ci_low"], found["train_auroc_ci_high"]
    assert limits == pytest.approx(expected, abs=1e-4)


def test_with_the_checks_off_ties_count_as_in_scikit_learn():
    frame = patients(200).with_columns(pl.col("x").round() + 0.1)
    outcome, (x, y) = fit(STATED, dealt(frame), min_cell=1)[2], frame.to_numpy().T
    assert outcome.metrics["train_auprc"] == pytest.approx(metrics.average_precision_score(y, x))
    for row in outcome.tables["thresholds"]:
        called = x > logit(row["threshold"])
        assert row["sensitivity"] == pytest.approx(metrics.recall_score(y, called))
        assert row["ppv"] == pytest.approx(metrics.precision_score(y, called))
        assert row["npv"] == pytest.approx(metrics.precision_score(y, called, pos_label=0))


def test_repeated_visits_do_not_narrow_the_interval_and_cost_the_only_further_sum():
    def run(visits):
        frame, method = patients(300).with_row_index("id"), method_of(LOGISTIC)
        silos = [pl.concat([part] * visits) for part in dealt(frame)]
        result, sums = recorded(method, rows_of(method, silos, unit="id"))
        found = result.outcome.metrics
        further = [made for made in sums if made.sum in method.evaluation.performance.sums]
        return found["train_auroc_ci_high"] - found["train_auroc_ci_low"], further

    (once, none), (four_times, (made,)) = run(1), run(4)
    assert four_times == pytest.approx(once, rel=0.01) and not none
    assert made.state["roc"][made.state["roc"] > 0].min() >= 20  # all that silos are shown


def test_thresholds_show_no_few_patients_beside_the_roc_curve():
    frame = patients(400)
    outcome, events = fit(LOGISTIC, dealt(frame))[2], frame["y"].sum()
    (roc,), table = outcome.plots["roc"].lines, outcome.tables["thresholds"]
    true = np.array([*roc.y, *(row["sensitivity"] for row in table)]) * events
    false = np.array([*roc.x, *(1 - row["specificity"] for row in table)]) * (400 - events)
    assert len(table) > 8 and "(training rows)" in outcome.plots["decision_curve"].title
    assert all(np.diff(np.unique(counts.round(6))).min() >= 5 for counts in (true, false))


def test_outcomes_that_change_places_within_a_step_move_no_threshold_nor_auprc():
    def published(top):
        y, cuts = np.array([*(np.arange(188) % 3 == 0), *top]), cuts_of({})
        counts = counted(np.linspace(-3, 3, len(y)), y, cuts)
        shared = spread(
            in_steps({}, counts, counts, 5)["counts"], middles(cuts), counts.sum(axis=0)
        )
        return average_precision(shared), at_thresholds(middles(cuts), shared, counts, 5)

    first = [False, True] * 5
    assert published(first) == published([*first[:8], True, False])


def test_a_curve_of_one_step_has_no_further_scores():
    rows = np.arange(120)
    frame = pl.DataFrame({"x": rows < 6, "y": (rows % 4 == 1) & (rows != 1)})
    outcome = fit(LOGISTIC, dealt(frame))[2]
    assert not {"train_brier", "train_calibration_slope"} & outcome.metrics.keys()
    assert "thresholds" not in outcome.tables and any("single step" in n for n in outcome.notes)


def test_classes_that_are_parted_perfectly_have_no_slope():
    frame = patients(200).with_columns(y=pl.col("x") > 0.3)
    found = fit(STATED, dealt(frame))[2].metrics
    assert "train_calibration_slope" not in found and found["train_calibration_intercept"] < 0
    assert found["train_auroc_ci_low"] == 1 and found["train_auprc"] > 1 - 5 / frame["y"].sum()


def amounts(size, seed, slope=0.5):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=size)
    return pl.DataFrame({"x": x, "y": rng.poisson(np.exp(2 + slope * x))})


@pytest.mark.parametrize(
    ("kind", "more", "shift"),
    [("linear", "", 1e9), ("poisson", "", 0), ("trees", f'task = "regression"\n{FEW}', 0)],
)
def test_numbers_are_calibrated_as_by_least_squares(kind, more, shift):
    train, test = (
        frame.with_columns(pl.col("y") + shift) for frame in (amounts(600, 0), amounts(300, 1, 0.3))
    )
    outcome, predicted = held_out(MODEL.format(kind, more), train, test)
    means, y = predicted["prediction"].to_numpy() - shift, test["y"].to_numpy() - shift
    found = [outcome.metrics[f"test_calibration_{name}"] for name in ("slope", "intercept")]
    assert found == pytest.approx([np.polyfit(means, y, 1)[0], np.mean(y - means)], abs=1e-3)


@pytest.mark.parametrize(("apart", "visits", "shown"), [(1, 1, False), (1, 9, False), (6, 1, True)])
def test_no_slope_rests_on_a_few_patients(apart, visits, shown):
    train = amounts(300, 0).with_columns(x=pl.col("x") > 0).with_row_index("id")
    test = amounts(150, 1).with_row_index("id", 300).with_columns(x=pl.col("id") < 300 + apart)
    tests = [pl.concat([part] * visits) for part in dealt(test)]
    outcome = fit(MODEL.format("linear", ""), dealt(train), tests, unit="id")[2]
    assert ("test_calibration_slope" in outcome.metrics) == shown
    assert any("Calibration" in note for note in outcome.notes) != shown


def graded(size, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=size)
    return pl.DataFrame({"x": x, "y": 2 * np.digitize(x + rng.normal(0, 0.5, size), [-0.5, 0.5])})


@pytest.mark.parametrize("min_cell", [1, 5])
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("trees", f'task = "multiclass"\n{FEW}'),
        ("ordinal", "classes = [0, 2, 4]"),
        ("mlp", "classes = [0, 2, 4]\n[training]\nrounds = 9"),
    ],
)
def test_several_classes_are_scored_as_scikit_learn_does(kind, more, min_cell):
    test = graded(450, 1)
    outcome, predicted = held_out(MODEL.format(kind, more), graded(600, 0), test, min_cell=min_cell)
    y, chances = test["y"].to_numpy(), predicted.drop("prediction").to_numpy()
    areas = metrics.roc_auc_score(y, chances, multi_class="ovr", average=None)
    assert [row["auroc"] for row in outcome.tables["classes"]] == pytest.approx(areas, abs=5e-4)
    assert outcome.metrics["test_auroc"] == pytest.approx(areas.mean(), abs=5e-4)
    brier = metrics.brier_score_loss(y, chances)
    assert outcome.metrics["test_brier"] == pytest.approx(brier, abs=1e-4)
    exact = metrics.confusion_matrix(y, predicted["prediction"].cast(int)).ravel().tolist()
    shown = [row[f"predicted={name}"] for row in outcome.tables["confusion"] for name in "024"]
    hidden = ["suppressed" if cell < 5 else 5 * round(cell / 5) for cell in exact]
    assert shown == (hidden if min_cell > 1 else exact) and "suppressed" in hidden


def test_a_cell_of_one_patients_many_visits_is_suppressed():
    lone = pl.DataFrame({"x": [4.0] * 12, "y": 0, "id": 9999})
    train, test = (
        graded(450, seed).with_columns(id=pl.int_range(450) + 450 * seed) for seed in (0, 1)
    )
    tests = dealt(test.filter((pl.col("y") > 0) | (pl.col("x") < 0)))
    tests[0] = pl.concat([tests[0], lone], how="vertical_relaxed")
    study = MODEL.format("trees", f'task = "multiclass"\n{FEW}')
    first = fit(study, dealt(train), tests, unit="id")[2].tables["confusion"][0]
    assert first["predicted=4"] == "suppressed" and first["predicted=0"] > 50
