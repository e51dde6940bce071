"""Each strategy against a hand calculation, on a loss whose gradient can be done in the head."""

import numpy as np
import polars as pl
import pytest
from federation import sums_of
from sklearn.linear_model import LogisticRegression

from cosilo.core.errors import CosiloError
from cosilo.learning.cells.columns import Column
from cosilo.learning.driver import fit_here
from cosilo.learning.evaluation.scores import sigmoid
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.outcome import Fit, Outcome
from cosilo.learning.method.rows import Rows
from cosilo.learning.method.study import AnalysisSettings, Options, Training
from cosilo.learning.procedure import Procedure
from cosilo.learning.training.learner import Learner
from cosilo.learning.training.strategies import STRATEGIES, strategy_for
from cosilo.learning.training.trainer import Problem


class Glm(Problem):
    def __init__(self, frame, link):
        self.x, self.y = frame.drop("y").to_numpy(), frame["y"].to_numpy()
        self.size, self.link = frame.height, link

    def gradient(self, weights, batch):
        x = self.x[batch]
        return x.T @ (self.link(x @ weights) - self.y[batch]) / len(x)


class Toy(Learner):
    default_metric = "loss"
    model_arrays = ("weights", "control")

    def __init__(self, silos=2, width=1, link=lambda z: z, **training):
        analysis = AnalysisSettings(model=Options(kind="toy"), training=Training(**training))
        super().__init__(analysis, Agreement(silos, silos, min_silos=2, min_cell=0))
        self.width, self.link = width, link

    def outcomes(self):
        return [Column("y", "number", outcome=True)]

    def sums(self):
        self.rounds = strategy_for(self)
        return [self.rounds.sum]

    def run(self):
        return Fit(
            Outcome(), (yield from self.rounds(self.start | {"rows": np.array(self.counts.rows)}))
        )

    def initial(self, state):
        return {"weights": np.zeros(self.width)}

    def trainer(self, state, rows):
        return Glm(rows.train, self.link)

    def score(self, model, frame):
        return {}

    predict = metrics = None


def silo(name, x, y):
    frame = pl.DataFrame(np.array(x, float).reshape(len(y), -1)).with_columns(y=np.array(y, float))
    return Rows(name, frame, frame.clear())


# The gradients are w - 4 at a, of one row, and 4w - 4 at b, of three.
PAIR = [silo("a", [1], [4]), silo("b", [2, 2, 2], [2, 2, 2])]


def weight(**training):
    settings = {"rounds": 1, "local_epochs": 2, "learning_rate": 0.1} | training
    return fit_here(Toy(**settings), PAIR)[0].model["weights"].item()


# From 0, a goes to 0.4 and 0.76, and b to 0.4 and 0.64. From w they end at 0.81w + 0.76 and
# 0.36w + 0.64, so the mean change is 0.67 - 0.5275w.
def change(w):
    return 0.67 - 0.5275 * w


def test_fedavg_weights_silos_by_their_rows():
    assert weight() == pytest.approx((0.76 + 3 * 0.64) / 4)


def test_fedprox_pulls_the_second_step_back():
    assert weight(strategy="fedprox", mu=0.5) == pytest.approx(0.67 - 0.1 * 0.5 * 0.4)


def test_fedprox_is_fedavg_only_when_mu_is_zero():
    assert weight(strategy="fedprox", mu=0, rounds=5) == weight(rounds=5)
    assert weight(strategy="fedprox", rounds=5) != weight(rounds=5)


def test_fedavgm_carries_the_last_change():
    expected = 0.67 + 0.5 * 0.67 + change(0.67)
    assert weight(strategy="fedavgm", momentum=0.5, rounds=2) == pytest.approx(expected)


def test_fedadam_follows_the_paper():
    m, v = 0.067, 0.99e-6 + 0.01 * 0.67**2
    w = 0.1 * m / (v**0.5 + 1e-3)
    assert weight(strategy="fedadam", server_learning_rate=0.1) == pytest.approx(w, rel=1e-12)
    m, v = 0.9 * m + 0.1 * change(w), 0.99 * v + 0.01 * change(w) ** 2
    w += 0.1 * m / (v**0.5 + 1e-3)
    assert weight(strategy="fedadam", server_learning_rate=0.1, rounds=2) == pytest.approx(w)


def test_fedyogi_follows_the_paper():
    m, v = 0.067, 1e-6 + 0.01 * 0.67**2
    w = 0.1 * m / (v**0.5 + 1e-3)
    assert weight(strategy="fedyogi", server_learning_rate=0.1) == pytest.approx(w, rel=1e-12)
    m, v = 0.9 * m + 0.1 * change(w), v + 0.01 * change(w) ** 2
    w += 0.1 * m / (v**0.5 + 1e-3)
    assert weight(strategy="fedyogi", server_learning_rate=0.1, rounds=2) == pytest.approx(w)


def test_scaffold_corrects_the_second_round():
    # The first leaves c_a = -3.8, c_b = -3.2 and c = -3.35: a adds 0.45 and b adds -0.15.
    a = 0.81 * 0.67 + 0.76 - 0.19 * 0.45
    b = 0.36 * 0.67 + 0.64 + 0.16 * 0.15
    assert weight(strategy="scaffold", rounds=2) == pytest.approx((a + 3 * b) / 4)


@pytest.fixture(scope="module")
def skewed():
    """Six silos of unequal size, with 5% to 95% positives, and the pooled optimum."""
    rng = np.random.default_rng(0)
    ys = [rng.random(60 + 40 * i) < p for i, p in enumerate(np.linspace(0.05, 0.95, 6))]
    xs = [np.c_[np.ones(len(y)), rng.normal(size=(len(y), 2)) + y[:, None]] for y in ys]
    pooled = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-12)
    optimum = pooled.fit(np.vstack(xs), np.concatenate(ys)).coef_[0]
    return [silo(str(i), x, y) for i, (x, y) in enumerate(zip(xs, ys, strict=True))], optimum


@pytest.mark.parametrize("sample", [None, 0.5])
def test_scaffold_reaches_the_pooled_optimum_where_fedavg_drifts(skewed, sample):
    silos, optimum = skewed
    gaps = {}
    for strategy in ("fedavg", "scaffold"):
        toy = Toy(6, 3, sigmoid, strategy=strategy, rounds=80, local_epochs=30, sample=sample)
        gaps[strategy] = np.linalg.norm(fit_here(toy, silos)[0].model["weights"] - optimum)
    assert gaps["scaffold"] < 1e-4 < 0.05 < gaps["fedavg"]


def test_scaffolds_control_is_the_mean_over_absent_silos_too(skewed):
    silos, _ = skewed
    result, kept = fit_here(Toy(6, 3, sigmoid, strategy="scaffold", rounds=2, sample=0.34), silos)
    controls = [local.get("control", np.zeros(3)) for local in kept]
    assert {} in kept
    mean = np.average(controls, axis=0, weights=[rows.train.height for rows in silos])
    assert result.model["control"] == pytest.approx(mean)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_step_keeps_float32_and_leaves_the_state_alone(strategy):
    start = {"weights": np.ones(1, np.float32)}
    *_, last = sums_of(Toy(strategy=strategy, rounds=3), PAIR, start)
    floats = {a.dtype for a in (last.given[1] | last.state).values() if a.dtype.kind == "f"}
    assert floats == {np.dtype(np.float32)}


@pytest.mark.parametrize("training", [{"mu": 1}, {"momentum": 0.5, "strategy": "scaffold"}])
def test_another_strategys_setting_is_refused(training):
    with pytest.raises(CosiloError, match="has no use in this strategy"):
        Procedure(Toy(**training))
