import numpy as np
import pytest
from private_cases import method, silos_of

from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.study import Training
from cosilo.learning.method.sums import Total
from cosilo.learning.methods.neural.mlp import Mlp
from cosilo.learning.noisy.silo_level import SiloFit, clipped
from cosilo.privacy.accounting import calibrated


class Network(Mlp):
    has_private_form = True


def network():
    analysis = method("mlp", 1000).analysis
    privacy = analysis.privacy.model_copy(update={"protect": "silo", "clip": 0.01})
    training = Training(strategy="fedavg", sample=0.5, rounds=2, server_learning_rate=1)
    analysis = analysis.model_copy(update={"privacy": privacy, "training": training})
    return Network(analysis, Agreement(10, 10))


def test_sampling_earns_nothing_and_shares_fit_the_sample():
    fit = SiloFit(network(), 1.0)
    assert fit.sum.release == calibrated(1000, 1e-5, 1.0, 2, "silo")
    assert fit.sum.shares == 4


def test_the_model_moves_by_the_mean_of_the_clipped_changes():
    made = network()
    fit, silos = SiloFit(made, 1.0), silos_of(made, 50)[:5]
    start = {"rows": np.array(250), "fill": np.zeros(3), "scale": np.array([60.0, 1, 1, 1])}
    before = fit.begin(start)
    total = {"change": sum(fit.sum.contribute(before, rows)["change"] for rows in silos)}
    after = fit.advance(before, Total(total, len(silos)), 0)
    changes = [fit.sum.measure(before, rows)["change"] for rows in silos]
    assert np.linalg.norm(changes, axis=1) == pytest.approx(1)
    assert after["weights"].dtype == np.float32
    moved = after["weights"] - before["weights"]
    assert moved == pytest.approx(0.01 * np.mean(changes, axis=0), abs=4e-4)


def test_a_silos_value_is_clipped_to_its_bound():
    assert clipped(np.array(50.0), 20.0) == 1
    assert clipped(np.array([3.0, 4.0]), 10.0) == pytest.approx([0.3, 0.4])


def test_a_change_that_diverged_counts_as_none():
    assert not clipped(np.array([1.0, np.nan]), 1.0).any()
