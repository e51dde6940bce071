import numpy as np
import pytest
from private_cases import method, silos_of

from cosilo.learning.driver import Course
from cosilo.learning.method.study import Training
from cosilo.learning.method.sums import Agreement
from cosilo.learning.methods.neural.mlp import Mlp
from cosilo.learning.noisy.silo_level import SiloFit, SiloSums, clipped
from cosilo.privacy.accounting import calibrated


class Network(Mlp):
    has_private_form = True


def network():
    analysis = method("mlp", 1000).analysis
    privacy = analysis.privacy.model_copy(update={"protect": "silo", "clip": 0.01})
    training = Training(strategy="fedavg", sample=0.5, rounds=2, server_learning_rate=1)
    analysis = analysis.model_copy(update={"privacy": privacy, "training": training})
    return Network(analysis, Agreement(10, 10))


def one_sum(phase, state, silos):
    course = Course.start([phase], state)
    given = [phase.contribute(course.state, rows, {})[0] for rows in silos]
    total = {name: sum(each[name] for each in given) for name in given[0]}
    return course.state, course.advanced(total, len(silos)).state


def test_sampling_earns_nothing_and_shares_fit_the_sample():
    fit = SiloFit(network(), 1.0)
    assert fit.release == calibrated(1000, 1e-5, 1.0, 2, "silo")
    assert fit.shares == 4


def test_the_model_moves_by_the_mean_of_the_clipped_changes():
    made = network()
    fit, silos = SiloFit(made, 1.0), silos_of(made, 50)[:5]
    start = {"rows": np.array(250), "fill": np.zeros(3), "scale": np.array([60.0, 1, 1, 1])}
    before, after = one_sum(fit, start, silos)
    changes = [fit.measure(before, rows, {})[0]["change"] for rows in silos]
    assert np.linalg.norm(changes, axis=1) == pytest.approx(1)
    assert after["weights"].dtype == np.float32
    moved = after["weights"] - before["weights"]
    assert moved == pytest.approx(0.01 * np.mean(changes, axis=0), abs=4e-4)


def test_sums_clip_each_silo():
    made = network()
    sums = SiloSums(made, 1.0, {"rows": 20.0}, lambda _, rows, __: {"rows": rows.train.height})
    _, state = one_sum(sums, {}, silos_of(made, 50))
    assert state["_sums.rows"] == pytest.approx(200, abs=4 * state["_sums.error.rows"])


def test_a_change_that_diverged_counts_as_none():
    assert not clipped(np.array([1.0, np.nan]), 1.0).any()
