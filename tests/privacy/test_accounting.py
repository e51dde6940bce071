import math
from dataclasses import replace

import opendp.prelude as dp
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from dp_accounting.rdp import RdpAccountant
from scipy import integrate, stats

from cosilo.privacy.accounting import (
    Release,
    _log_moment,
    calibrated,
    cost,
    epsilon,
    epsilon_at,
    patient_cost,
    sampled,
)

PLAN = [Release(30.0), Release(20.0, 4), Release(28.0, 40), Release(25.0, 2)]


def test_epsilon_is_a_little_above_that_of_the_exact_loss_distribution():
    accountant = PLDAccountant()
    for release in PLAN:
        accountant.compose(GaussianDpEvent(release.noise_multiplier), release.count)
    assert 1 < epsilon(PLAN, 1e-6) / accountant.get_epsilon(1e-6) < 1.1


@pytest.mark.parametrize(("stated", "delta"), [(0.1, 1e-6), (1, 1e-6), (1, 1e-4), (8, 1e-5)])
def test_the_stated_epsilon_meets_the_definition_by_integration(stated, delta):
    sigma = calibrated(stated, delta, 1, 1, "train").noise_multiplier

    def excess(x):
        return stats.norm.pdf(x, 1, sigma) - math.exp(stated) * stats.norm.pdf(x, 0, sigma)

    start = stated * sigma**2 + 0.5  # where the excess turns positive
    found, _ = integrate.quad(excess, start, start + 12 * sigma, epsabs=1e-15)
    assert 0.1 * delta < found < 0.4 * delta


def test_opendp_finds_no_higher_epsilon():
    dp.enable_features("contrib")
    space = dp.atom_domain(T=float, nan=False), dp.absolute_distance(T=float)
    gaussians = [
        dp.m.make_gaussian(*space, r.noise_multiplier) for r in PLAN for _ in range(r.count)
    ]
    composed = dp.c.make_composition(gaussians)
    assert cost(PLAN) == pytest.approx(2 * composed.map(1.0))  # rho is half of mu squared
    theirs = dp.c.make_zCDP_to_approxDP(composed).map(1.0).epsilon(1e-6)
    assert theirs <= epsilon(PLAN, 1e-6) < 1.001 * theirs


def test_held_out_patients_pay_apart_from_training_patients():
    assert cost([Release(2.0, 3), Release(1.0, 1, "test"), Release(2.0, 2)]) == 1.25
    assert cost([Release(2.0), Release(1.0, 1, "test")]) == 1
    assert cost([Release(2.0), Release(1.0, 1, "test"), Release(1.0, 1, "silo")]) == 2


def test_a_silo_level_release_costs_a_patient_four_times_as_much():
    assert patient_cost([Release(2.0, 3, "silo")]) == 4 * cost([Release(2.0, 3, "silo")]) == 3


def test_no_release_costs_nothing():
    assert epsilon([], 1e-6) == 0


@pytest.mark.parametrize("stated", [1e-6, 0.01, 1, 1000])
@pytest.mark.parametrize("delta", [1e-15, 1e-6, 0.1])
def test_a_plan_keeps_within_any_limit_that_a_study_may_state(stated, delta):
    assert epsilon([calibrated(stated, delta, 1, 1, "train")], delta) <= stated


@pytest.mark.parametrize(("stated", "steps", "rate"), [(3, 500, 0.04), (8, 20, 0.2)])
def test_a_sampled_cost_holds_in_part_in_any_total_and_at_any_delta(stated, steps, rate):
    step = sampled(stated, 1e-5, 1, steps, rate)
    event = PoissonSampledDpEvent(rate, GaussianDpEvent(step.noise_multiplier))
    orders = [2.5, *range(2, 40)]

    def true(times, delta, accountant=None):
        return (accountant or RdpAccountant(orders)).compose(event, times).get_epsilon(delta)

    exact = true(steps, 1e-5, PLDAccountant(value_discretization_interval=1e-2))
    assert exact < epsilon([replace(step, count=steps)], 1e-5) <= stated
    assert stated < 1.5 * exact or steps < 100  # with few steps, sampling earns little
    low = RdpAccountant([3]).compose(event).rdp[0]
    assert _log_moment(step.noise_multiplier, rate, 3) == pytest.approx(2 * low, 1e-6)
    assert true(1, 1e-5) < 1.02 * epsilon([step], 1e-5)
    for runs, delta in [(1, 1e-15), (7, 1e-9)]:
        total = runs * cost([replace(step, count=steps)])
        assert true(runs * steps, delta) < 1.02 * epsilon_at(total, delta)
