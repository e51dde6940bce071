"""The three things that the guarantee rests on: sensitivity, noise and the plan's price."""

from dataclasses import replace

import numpy as np
import pytest
from federation import sums_of
from private_cases import MODELS, method, outlier, silos_of, with_patient
from scipy import special, stats

from cosilo.learning.driver import fit_here
from cosilo.learning.noisy import auroc
from cosilo.learning.noisy.guarantee import guarantee
from cosilo.learning.noisy.histogram import linear_binning
from cosilo.learning.noisy.scorecard import Scored
from cosilo.privacy import noise
from cosilo.privacy.accounting import epsilon


def with_champion(kind, stated, more=""):
    if "trees" in kind:  # later rounds are like the first four
        more += "[training]\nrounds = 4"
    made = method(kind, stated, more)
    silos = silos_of(made, 100, 100)
    if hasattr(made, "champion"):
        champion = method(kind, stated, more)
        made.champion = champion, fit_here(champion, silos)[0].model
    return made, [replace(rows, champion=rows.test) for rows in silos]


def moved(noisy, state, rows, other):
    """How far each block of the exact sum differs between two tables."""
    with np.errstate(all="ignore"):
        first, second = noisy.measure(state, rows), noisy.measure(state, other)
    return {name: second[name] - first[name] for name in noisy.blocks(state)}


def crafted(state, rng):
    """The state as a dishonest coordinator might send it."""
    factors = [-1, 0, 1e-300, 1e-9, 1, 1, 1, 1, 1e9, 1e300, np.nan, np.inf]
    with np.errstate(all="ignore"):
        return {
            name: np.asarray(array * rng.choice(factors)) if array.dtype.kind == "f" else array
            for name, array in state.items()
        }


COMPARED = [("logistic", "accuracy_silo_mean"), ("logistic", "loss"), ("linear", "r2")]


@pytest.mark.parametrize(("kind", "metric"), [(kind, None) for kind in MODELS] + COMPARED)
def test_one_patient_moves_no_block_by_more_than_one_whatever_the_state(kind, metric):
    made, silos = with_champion(kind, 30, f'[training]\nmetric = "{metric}"' if metric else "")
    rng, seen = np.random.default_rng(0), set()
    for noisy, step, _, state, *_ in sums_of(made, silos):
        if step > 3:
            continue
        seen.add(noisy.name)
        for shown in (state, *(crafted(state, rng) for _ in range(3))):
            for splits in (["train"], ["test"], ["train", "test"]):
                rows = replace(silos[0], memo={})
                change = moved(noisy, shown, rows, with_patient(rows, outlier(made), *splits))
                # A patient pays for the sums of one side only, that of training if on both.
                limit = 1 + 1e-9 if noisy.release.reads == splits[0] else 1e-9
                assert all(np.linalg.norm(block) <= limit for block in change.values()), noisy.name
    fitted = {"fit", "quantiles" if "trees" in kind else "calibrate", "evaluate", "compare"}
    assert "count" in seen and (kind == "describe" or fitted <= seen)


def test_a_grid_out_of_order_does_not_let_one_patient_move_the_others():
    rng = np.random.default_rng(0)
    for _ in range(200):
        grid, values = rng.permutation(np.linspace(-4, 4, 40)), np.sort(rng.normal(size=300))
        values[0] = rng.normal(0, 3)
        for count in (
            lambda v, grid=grid: linear_binning(v, grid, np.ones(len(v))),
            lambda v, grid=grid: auroc.binned(special.expit(v), v * 0, np.ones(len(v)), grid),
        ):
            assert np.linalg.norm(count(values) - count(values[1:])) <= 1 + 1e-9


def test_no_chances_move_the_calibration_of_classes_by_more_than_one():
    made, rng = method("mlp-multiclass"), np.random.default_rng(0)
    (noisy,) = [each for each in made.sums() if each.name == "calibrate"]
    for chances in [[0.5, 0.5, 0], [1, 1, 1], [0, 1, 0], *rng.normal(0.3, 0.5, (300, 3))]:
        row = Scored(np.array([chances], float), np.zeros(1), np.ones(1))
        noisy.scored = lambda *_, row=row: row
        assert max(map(np.linalg.norm, noisy.measure({}, None).values())) <= 1 + 1e-9


@pytest.mark.parametrize("kind", MODELS)
def test_every_value_sent_is_noisy_and_has_the_same_shape_without_rows(kind):
    made = method(kind, more="[training]\nrounds = 2" * ("trees" in kind))
    silos = silos_of(made, 100)
    empty = replace(silos[0], train=silos[0].train.clear(), memo={})
    for noisy, step, _, state, *_ in sums_of(made, silos):
        if step < 2:
            draws = [noisy.contribute(state, rows) for rows in [silos[0]] * 10 + [empty]]
            for name in draws[0]:
                values = np.stack([draw[name] for draw in draws])
                assert values.dtype == np.int64
                assert (values[:10].std(axis=0) > 2).all()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("champion", [False, True])
def test_each_side_of_the_plan_costs_at_most_the_stated_epsilon(kind, champion):
    made = method(kind, 0.7, "" if kind == "describe" else "[training]\nrounds = 7")
    made.champion = (made, {}) if champion else None
    plan = [replace(noisy.release, count=noisy.times) for noisy in made.sums()]
    for reads in {release.reads for release in plan}:
        assert 0.6999 < epsilon([r for r in plan if r.reads == reads], 1e-5) <= 0.7


def many_totals(noisy, state, silos, copies, monkeypatch):
    """Totals of one sum drawn many times over, by stacking each silo's exact values."""
    total = {}
    for rows in silos:
        exact = noisy.measure(state, rows)
        stacked = {name: np.tile(np.ravel(exact[name]), (copies, 1)) for name in exact}
        with monkeypatch.context() as patch:
            patch.setattr(noisy, "measure", lambda *_, stacked=stacked: stacked)
            given = noisy.contribute(state, rows)
        total = {name: total.get(name, 0) + given[name] for name in given}
    return {name: each.read(total[name]) for name, each in noisy.noises(state).items()}


@pytest.mark.parametrize(
    ("trust", "quorum", "unknown"), [("shared", 7, 6), ("shared", 5, 4), ("none", 7, 1)]
)
def test_totals_hold_the_accounted_noise_at_the_quorum_less_one_member(
    trust, quorum, unknown, monkeypatch
):
    made = method("logistic", 20, f'trust = "{trust}"', silos=7, quorum=quorum)
    silos = silos_of(made, 100, 50)
    for noisy, step, _, state, *_ in sums_of(made, silos):
        if step < 2:
            totals = many_totals(noisy, state, silos[:unknown], 10_000, monkeypatch)
            cost = sum(1 / total.var(axis=0).mean() for total in totals.values())
            assert cost == pytest.approx(noisy.release.noise_multiplier**-2, rel=0.05)


def audited_epsilon(monkeypatch, trials=10_000):
    """A lower bound, with 99% confidence, from telling tables with and without a patient apart.

    Jagielski et al., "Auditing Differentially Private Machine Learning" (NeurIPS 2020). The
    attacker knows all other rows, sees every total, and has one of the three silos on its side.
    """
    made = method("logistic")
    silos = silos_of(made, 100)
    planted = with_patient(silos[0], outlier(made), "train")
    evidence = np.zeros((2, trials))
    for noisy, _, _, state, *_ in list(sums_of(made, silos)):
        change = moved(noisy, state, silos[0], planted)
        for world, rows in enumerate((silos[0], planted)):
            totals = many_totals(noisy, state, [rows, silos[1]], trials, monkeypatch)
            for name, each in noisy.noises(state).items():
                evidence[world] += totals[name] @ np.ravel(change[name]) / each.multiplier**2
    false, true = (evidence > np.quantile(evidence[0], 0.99)).sum(axis=1)
    most_false = stats.binomtest(false, trials).proportion_ci(0.99).high
    least_true = stats.binomtest(true, trials).proportion_ci(0.99).low
    bound = float(np.log((least_true - 1e-5) / most_false))
    print(f"audited epsilon: {bound:.2f}")
    return bound


def test_an_audit_sees_the_patient_but_stays_under_the_stated_epsilon(monkeypatch):
    assert 0 < audited_epsilon(monkeypatch) < 1


def test_the_audit_catches_a_quarter_of_the_noise(monkeypatch):
    whole = noise.standard_normal
    monkeypatch.setattr(noise, "standard_normal", lambda size: whole(size) / 4)
    assert audited_epsilon(monkeypatch) > 1


def test_the_guarantee_in_words_never_rounds_down():
    words = guarantee(method("logistic").analysis.privacy, 1.0004)
    assert "epsilon 1.001 and delta 1e-05" in words
    assert "2.73 times" in words
