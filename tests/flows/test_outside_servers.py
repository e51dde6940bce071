"""The demo against Prefect and MLflow servers on PostgreSQL, set up as infra/compose.yaml does."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np
import polars as pl
import psycopg
import yaml
from postgres import postgres

INFRA = Path(__file__).parents[2] / "infra"
BIN = Path(sys.executable).parent
PASSWORD = "0123abcd"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def compose_services(folder, database, prefect, mlflow):
    """The Compose file, with this machine's loopback and folders in place of the containers'."""
    text = re.sub(r"\$\{\w+_PASSWORD[^}]*\}", PASSWORD, (INFRA / "compose.yaml").read_text())
    here = {
        "0.0.0.0": "127.0.0.1",
        "postgres:5432": f"127.0.0.1:{database}",
        "//prefect:4200": f"//127.0.0.1:{prefect}",
        "//mlflow:5000": f"//127.0.0.1:{mlflow}",
        "4200": str(prefect),
        "5000": str(mlflow),
        "/tmp/prefect": f"{folder}/prefect",
        "/data/artifacts": f"{folder}/artifacts",
    }
    text = re.sub("|".join(map(re.escape, here)), lambda found: here[found[0]], text)
    return yaml.safe_load(text)["services"]


@contextmanager
def started(service, log):
    program, *words = service["command"]
    env = os.environ | service["environment"]
    with log.open("w") as out:
        server = subprocess.Popen(
            [BIN / program, *words],
            env=env,
            cwd=log.parent,
            stdout=out,
            stderr=out,
            start_new_session=True,
        )
    try:
        yield server
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def await_health(service, server, log):
    _, _, *check = service["healthcheck"]["test"]
    give_up = time.monotonic() + 300
    while subprocess.run([sys.executable, *check], capture_output=True).returncode:
        assert server.poll() is None and time.monotonic() < give_up, log.read_text()
        time.sleep(1)


def create_databases(url, service):
    psql = ["psql", "-Xq", "-vON_ERROR_STOP=1", "-f", INFRA / "databases.sql", url]
    subprocess.run(psql, env=os.environ | service["environment"], check=True)


def select(url, database, query):
    with psycopg.connect(url, dbname=database) as connection:
        return connection.execute(query).fetchall()


def test_the_demo_runs_on_outside_servers_and_its_model_predicts(tmp_path):
    home = tmp_path / "home"
    with ExitStack() as stack:
        url = stack.enter_context(postgres())
        services = compose_services(tmp_path, httpx.URL(url).port, free_port(), free_port())
        create_databases(url, services["postgres"])
        logs = {name: tmp_path / f"{name}.log" for name in ("prefect", "mlflow")}
        servers = {name: stack.enter_context(started(services[name], logs[name])) for name in logs}
        for name, server in servers.items():
            await_health(services[name], server, logs[name])
        env = os.environ | services["coordinator"]["environment"] | {"COSILO_HOME": str(home)}

        def cosilo(*words):
            done = subprocess.run([BIN / "cosilo", *words], env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout

        result = json.loads(cosilo("demo", "--json"))
        assert result["model_uri"] == "models:/admissions/1"
        rows = home / "demo" / "silos" / "dayton.csv"
        cosilo("predict", "admissions", rows, "--out", tmp_path / "risk.csv")

        stranger = httpx.get(f"{env['PREFECT_API_URL']}/admin/settings", trust_env=False)
        assert stranger.status_code == 401
        assert select(url, "prefect", "select state_name from flow_run") == [("Completed",)]
        tasks = dict(select(url, "prefect", "select name, state_name from task_run"))
        assert set(tasks.values()) == {"Completed"}
        for last in (*result["silos"], "sum"):
            rounds = [name for name in tasks if re.search(rf"(?i)round \d+ · {last}$", name)]
            assert len(rounds) == result["rounds"] == 10
        versions = "select name, version, run_id from model_versions"
        assert select(url, "mlflow", versions) == [("admissions", 1, result["run_id"])]
        assert select(url, "mlflow", "select status from runs") == [("FINISHED",)]

    assert not list(home.rglob("*.db"))
    table = pl.read_csv(rows).with_columns(Intercept=1)
    logit = 0
    for term, found in result["coefficients"].items():
        column, _, level = term.partition("=")
        logit += found["estimate"] * (table[column] == level if level else table[column]).to_numpy()
    predicted = pl.read_csv(tmp_path / "risk.csv")["prediction"].to_numpy()
    np.testing.assert_allclose(predicted, 1 / (1 + np.exp(-logit)), rtol=1e-6)
