"""Boosted trees against scikit-learn's HistGradientBoosting on the pooled rows.

    python benchmarks/trees.py DATA           # held-out scores, with default settings
    python benchmarks/trees.py --time         # a million rows over four silos, with equal trees

DATA has a folder a data set, with `<site>.csv`, `<site>.test.csv` and a reference.json. Scores are
computed in this process. The time is that of `cosilo run`, with its servers, TLS and masks.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from exactness import read
from sklearn.ensemble import HistGradientBoostingClassifier

from cosilo.learning.driver import fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.rows import Rows
from cosilo.learning.method.study import AnalysisSettings

SETS = ("california_housing", "gusto", "ist")
SILOS, FEATURES, TREES = 4, 20, 100


def score(folder: Path) -> None:
    reference = json.loads((folder / "reference.json").read_text())
    binary, sites = reference["family"] == "binomial", reference["sites"]
    task, metric = ("binary", "auroc") if binary else ("regression", "r2")
    features = dict.fromkeys(reference["numeric"], "number") | reference["categorical"]
    model = {"kind": "trees", "task": task, "target": reference["target"]}
    analysis = AnalysisSettings.model_validate({"features": features, "model": model})
    method = method_for(analysis, Agreement(len(sites), len(sites)))
    silos = []
    for site in sites:
        train, held_out = read(folder / f"{site}.csv", reference, method, {}), f"{site}.test.csv"
        held = (folder / held_out).exists()
        test = read(folder / held_out, reference, method, {}) if held else train.clear()
        silos.append(Rows(site, train, test))
    found = fit_here(method, silos)[0].outcome.metrics[f"test_{metric}"]
    pooled = reference["metrics"]["hist_gradient_boosting"][metric]["pooled_test"]
    print(f"{folder.name:20} {metric:6} cosilo {found:.3f}   pooled scikit-learn {pooled:.3f}")


def synthetic(rows: int) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, FEATURES))
    logits = x @ rng.normal(0, 0.3, FEATURES) + np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2]
    frame = pl.DataFrame(x, [f"x{i}" for i in range(FEATURES)], orient="row")
    return frame.with_columns(y=(logits > rng.logistic(size=rows)).astype(np.int8))


def write_study(folder: Path, frame: pl.DataFrame, trees: int) -> None:
    (folder / "silos").mkdir(exist_ok=True)
    for i in range(SILOS):
        frame[i::SILOS].write_parquet(folder / f"silos/s{i}.parquet")
        silo = f'name = "s{i}"\n[tables.t]\npath = "s{i}.parquet"\n'
        (folder / f"silos/s{i}.toml").write_text(silo)
    features = "".join(f'{name} = "number"\n' for name in frame.columns[:-1])
    (folder / "study.toml").write_text(
        f'name = "trees"\ntable = "t"\n[features]\n{features}'
        f'[model]\nkind = "trees"\ntarget = "y"\n[training]\nrounds = {trees}\n'
    )


def run(folder: Path) -> tuple[float, dict]:
    command = [Path(sys.executable).with_name("cosilo"), "run", "study.toml"]
    start = time.perf_counter()
    done = subprocess.run(
        [*command, "--silos", "silos", "--json"],
        cwd=folder,
        env=os.environ | {"COSILO_HOME": str(folder / "home")},
        capture_output=True,
    )
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - start, json.loads(done.stdout)


def race(rows: int) -> None:
    frame = synthetic(rows)
    x, y = frame.drop("y").to_numpy(), frame["y"].to_numpy()
    start = time.perf_counter()
    pooled = HistGradientBoostingClassifier(max_iter=TREES, early_stopping=False).fit(x, y)
    theirs = time.perf_counter() - start
    loss = -np.log(pooled.predict_proba(x)[np.arange(rows), y]).mean()
    print(f"scikit-learn's fit        {theirs:5.1f} s          loss {loss:.4f}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_study(folder, frame[:1000], 1)
        run(folder)  # makes the databases and compiles the loops, as only a first run does
        idle, _ = run(folder)
        write_study(folder, frame, TREES)
        ours, result = run(folder)
    loss, trees = result["metrics"]["train_loss"], result["rounds"]
    print(f"cosilo run, {trees} trees     {ours:5.1f} s  {ours / theirs:4.1f}x   loss {loss:.4f}")
    print(f"  less a run of one tree  {ours - idle:5.1f} s  {(ours - idle) / theirs:4.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if not (arguments.data or arguments.time):
        parser.error("give DATA, --time, or both")
    for name in SETS if arguments.data else ():
        score(arguments.data / name)
    if arguments.time:
        race(arguments.rows)
