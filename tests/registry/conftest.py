import socket
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager
from itertools import count

import httpx
import numpy as np
import pytest
from federation import fit

from cosilo.learning.method.study import Study
from cosilo.learning.model import Model
from cosilo.registry.store import Store
from cosilo.registry.summary import AnalysisSummary, RunSummary
from cosilo.registry.tracking import Tracker

STUDY = """
purpose = "<img src=x onerror=alert(1)> [a](http://example.invalid) **b**"
[features]
age = "number"
"=1+1" = "number"
"<script>alert(1)</script>" = ["a", "$x_{$", "=cmd"]
grade = [1, 2, 3]
[model]
kind = "logistic"
target = "y"
"""


def patients(rng, rows=200):
    age = rng.integers(20, 90, rows)
    return {
        "age": age,
        "=1+1": rng.normal(size=rows),
        "<script>alert(1)</script>": rng.choice(["a", "$x_{$", "=cmd"], rows).tolist(),
        "grade": rng.integers(1, 4, rows),
        "y": (rng.random(rows) < 1 / (1 + np.exp((age - 55) / 15))).astype(int),
    }


class Trial:
    """A really fitted model, to be tracked under any name."""

    def __init__(self):
        rng = np.random.default_rng(0)
        train, test = ([patients(rng) for _ in range(3)] for _ in range(2))
        method, result, self.outcome = fit(STUDY, train, test)
        self.model = Model(method.analysis, result.model)
        self.history = [
            {"round": i, "train_loss": 0.6 + 0.1 / i, "test_loss": 0.62 + 0.1 / i, "silos": 3}
            for i in range(1, 6)
        ]

    def study(self, name):
        return Study.model_validate({"name": name, "table": "t"} | tomllib.loads(STUDY))

    def start(self, store, name):
        return Tracker.start(store, self.study(name), ["north", "south", "west"])

    def summary(self, tracker, name, outcome=None, **more):
        reveals = [("count", 1, "rows in each level")]
        analysis = AnalysisSummary("logistic", 5, outcome or self.outcome, reveals, self.history)
        silos = {"north": "1a2b", "south": "3c4d", "west": "5e6f"}
        study = self.study(name).model_dump_json()
        return RunSummary(tracker.run_id, study, silos, {name: analysis}, 3, 5, **more)


@pytest.fixture(scope="session")
def trial():
    return Trial()


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("home") / "Application Support é")


_names = count()


@pytest.fixture
def name():
    return f"study-{next(_names)}"


@pytest.fixture(scope="session")
def finished(store, trial):
    """The tracker and summary of one whole run of the study "admissions"."""
    tracker = trial.start(store, "admissions")
    tracker.link("flow-1", "http://127.0.0.1:4200/runs/flow-run/flow-1")
    for metrics in trial.history:
        tracker.log(metrics["round"], {k: v for k, v in metrics.items() if k != "round"})
    summary = trial.summary(tracker, "admissions", gains={"north": {"alone": 0.7, "gain": -0.01}})
    return tracker, tracker.finish(summary, {"admissions": trial.model}, {})


@pytest.fixture(scope="session")
def serving():
    """Runs a server, given its command for a port, until the block ends."""

    @contextmanager
    def serving(command, **options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        with subprocess.Popen([sys.executable, *map(str, command(port))], **options) as server:
            try:
                deadline = time.monotonic() + 180
                while True:
                    assert server.poll() is None and time.monotonic() < deadline
                    try:
                        httpx.get(f"{url}/health", trust_env=False).raise_for_status()
                        break
                    except httpx.TransportError:
                        time.sleep(0.2)
                yield url, server
            finally:
                server.terminate()

    return serving
