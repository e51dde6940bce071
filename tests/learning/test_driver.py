"""Methods that are made of other methods, and the engine's refusals of a faulty one."""

import weakref

import numpy as np
import polars as pl
import pytest
from federation import fit, method_of, recorded, rows_of
from sites import FEATURES, patients
from weighting import STUDY, effect, people

from cosilo.core.errors import CosiloError
from cosilo.learning.driver import Driver, fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.study import AnalysisSettings, Options
from cosilo.learning.method.sums import Loop, Total
from cosilo.learning.model import Model
from cosilo.learning.predict import predict
from cosilo.learning.procedure import Procedure
from cosilo.plugin import Abreast, Method, Outcome, Sum, logistic

PEOPLE = [people(seed) for seed in range(3)]
SITES = [patients(seed) for seed in range(3)]


def test_two_fits_and_a_weighted_mean_equal_statsmodels():
    assert fit(STUDY, PEOPLE)[2].metrics["effect"] == pytest.approx(effect(PEOPLE), abs=1e-9)


@pytest.mark.parametrize("column", ["treated", "seen"])
def test_a_method_with_no_check_of_its_own_is_refused_on_one_event(column):
    frames = [frame.with_columns(pl.lit(0).alias(column)) for frame in PEOPLE]
    frames[0][0, column] = 1
    with pytest.raises(CosiloError, match=f"Value 1 of '{column}' has fewer than 5"):
        fit(STUDY, frames)


def run(kind, silos=SITES):
    features = {"age": "number", "dose": "number", "died": "number"}
    method = kind(AnalysisSettings(features=features, model=Options(kind="own")), Agreement(3, 3))
    Procedure(method)
    return fit_here(method, rows_of(method, silos))[0].outcome


def test_fits_abreast_share_their_sums_and_keep_their_own_answers(monkeypatch):
    class Both(Method):
        def sums(self):
            self.fits = dict(enumerate(logistic(self, "died", [name]) for name in ("age", "dose")))
            self.abreast = Abreast({i: part.sums for i, part in self.fits.items()})
            return self.abreast.sums

        def run(self):
            fits = yield from self.abreast.run({i: part.run() for i, part in self.fits.items()})
            return fits[0].outcome | fits[1].outcome

    alone, trips = {}, []
    for name in ("age", "dose"):
        method = method_of(
            f'features.{name} = "number"\nmodel = {{ kind = "logistic", target = "died" }}'
        )
        result, sums = recorded(method, rows_of(method, SITES))
        alone[name] = result.outcome.coefficients[name]
        trips.append(sum(made.sum.name != "evaluate" for made in sums))
    advance, made = Driver.advance, []
    monkeypatch.setattr(Driver, "advance", lambda driver, t: made.append(t) or advance(driver, t))
    coefficients = run(Both).coefficients
    assert {name: coefficients[name] for name in alone} == alone
    assert len(made) == max(trips)


def test_a_loops_earlier_state_is_freed_before_the_method_goes_on():
    seen = []

    class Steps(Loop):
        sum = Sum(lambda shown, rows: {"x": 1}, "", name="steps", times=2)

        def advance(self, state, total, step):
            seen.append(weakref.ref(weights := np.zeros(3)))
            return {"weights": weights}

        def end(self, state):
            return state

    class Stepping(Method):
        def sums(self):
            return [Steps.sum]

        def run(self):
            yield from Steps()({})
            return Outcome(metrics={"held": sum(each() is not None for each in seen)})

    assert (run(Stepping).metrics["held"], len(seen)) == (1, 2)


def faulty(measure=lambda shown, rows: {"x": 1}, order=(0, 1)):
    class Faulty(Method):
        def sums(self):
            self.own = [Sum(measure, "", name=name) for name in ("first", "second", "unlisted")]
            return self.own[:2]

        def run(self):
            for place in order:
                yield from self.own[place]()
            return Outcome(7)

    return Faulty


@pytest.mark.parametrize("order", [(1, 0), (0, 0), (2,)])
def test_a_sum_out_of_turn_is_refused(order):
    assert run(faulty()).rows == 7
    with pytest.raises(CosiloError, match="out of turn"):
        run(faulty(order=order))


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda rows: np.array([True]), "'x' is bool"),
        (lambda rows: np.zeros(2, np.uint8), "'x' is uint8"),
        (lambda rows: np.zeros(int(rows.train["died"].sum())), "differ in shape"),
        (lambda rows: np.array(1e60), "too large"),
        (lambda rows: np.array([2**30], np.int32), "too large"),
        (lambda rows: np.array([np.inf], np.float32), "not finite"),
    ],
)
def test_a_contribution_that_could_not_be_masked_is_refused_here_too(measure, message):
    with pytest.raises(CosiloError, match=message):
        run(faulty(lambda shown, rows: {"x": measure(rows)}))


def test_a_method_sees_no_held_out_rows_that_the_counts_have_not_cleared():
    method = method_of(FEATURES + '[model]\nkind = "logistic"\ntarget = "died"')
    for tests, cleared in (SITES, True), ([*SITES[:2], SITES[2].clear()], False):
        silos = rows_of(method, SITES, tests)
        for made in recorded(method, silos)[1][2:]:
            assert made.rows(silos[0]).test.is_empty() != cleared


def test_a_replay_keeps_the_stored_state_though_its_arithmetic_differs():
    method = method_of(FEATURES + '[model]\nkind = "logistic"\ntarget = "died"')
    *before, last = [
        made for made in recorded(method, rows_of(method, SITES))[1] if made.sum.name != "evaluate"
    ]
    phases = [made.phase for made in before]
    nudged = [
        Total(
            {
                n: np.asarray(a * (1 + 2e-16) if a.dtype.kind == "f" else a)
                for n, a in made.total.items()
            },
            3,
        )
        for made in before
    ]
    driver = Driver(Procedure(method))
    driver.replay(zip(phases, nudged, strict=True), last.phase, last.step, last.state)
    assert driver.state is last.state and driver.step == last.step
    with pytest.raises(CosiloError, match="cannot be resumed here"):
        Driver(Procedure(method)).replay(zip(phases[:2], nudged, strict=False), 9, 0, {})


@pytest.mark.parametrize(("arm", "message"), [([1], "Arm 1, with an outcome"), ([0, 1], "of 'y'")])
def test_a_few_known_values_are_refused(arm, message):
    lost = pl.col("treated").is_in(arm) & (pl.col("seen").cum_sum().over("treated") > 1)
    frames = [frame.with_columns(y=pl.when(~lost).then(1.0)) for frame in PEOPLE]
    frames[1:] = [
        f.with_columns(y=pl.when(~pl.col("treated").is_in(arm)).then("y")) for f in frames[1:]
    ]
    with pytest.raises(CosiloError, match=message):
        fit(STUDY, frames)


def test_a_total_is_journalled_as_it_was_told():
    class Meddling(Method):
        def sums(self):
            self.own = Sum(lambda shown, rows: {"x": 2.0}, "")
            return [self.own]

        def run(self):
            total = yield from self.own()
            total["x"] = total["x"] / 3
            return Outcome(metrics={"x": total["x"]})

    method = Meddling(AnalysisSettings(model=Options(kind="own")), Agreement(3, 3))
    result, sums = recorded(method, rows_of(method, SITES))
    driver = Driver(Procedure(method))
    told = [driver.advance(Total(made.total, 3)) for made in sums]
    assert (told[-1]["x"], result.outcome.metrics["x"]) == (6, 2)


def test_a_stored_model_of_a_method_with_parts_predicts(tmp_path, monkeypatch):
    (tmp_path / "wrapping.py").write_text(
        "from cosilo.plugin import Predictor, logistic\n"
        "import polars as pl\n"
        "class Wrap(Predictor):\n"
        "    score = metrics = None\n"
        "    def sums(self):\n"
        "        self.part = logistic(self, 'died')\n"
        "        return self.part.sums\n"
        "    def run(self):\n"
        "        return self.part.run()\n"
        "    def predict(self, model, frame):\n"
        "        return pl.DataFrame({'prediction': self.part.predict(model, frame)})\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for keys in (
        'kind = "custom"\npackage = "wrapping:Wrap"',
        'kind = "logistic"\ntarget = "died"',
    ):
        method, result, _ = fit(f"{FEATURES}[model]\n{keys}", SITES)
        stored = Model.from_bytes(Model(method.analysis, result.model).to_bytes())
        found.append(predict(stored, SITES[0].drop("died")))
    assert found[0].equals(found[1])
