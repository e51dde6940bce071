"""Time every kind of model on four silos, beside a library on the pooled rows.

    uv run python benchmarks/kinds.py [KIND ...]

Every figure is a whole process, from its start to its result, reading CSV files, with `cosilo up`
running. The "API" column is the call of `cosilo.run` in a Python that has already started.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from startup import COSILO, seconds, up

import cosilo

EXAMPLES = Path(cosilo.__file__).parent / "examples"
COLUMNS = [f"x{i}" for i in range(20)]
FEATURES = "[features]\n" + "".join(f'{name} = "number"\n' for name in COLUMNS)
BOUNDS = ", ".join(f"{name} = [-5, 5]" for name in COLUMNS)
BINARY = 'task = "binary"\ntarget = "logistic"'
# For each kind: the rest of its [model], and the rows of the large input.
KINDS = {
    "linear": ('target = "linear"', 2_000_000),
    "logistic": ('target = "logistic"', 2_000_000),
    "poisson": ('target = "poisson"', 2_000_000),
    "cox": ('time = "time"\nevent = "event"', 400_000),
    "describe": ('by = "logistic"', 2_000_000),
    "survival": ('time = "time"\nevent = "event"\nby = "logistic"', 2_000_000),
    "private": (
        f'target = "logistic"\n[privacy]\nepsilon = 1\ndelta = 1e-7\nbounds = {{{BOUNDS}}}',
        2_000_000,
    ),
    "trees": (BINARY, 1_000_000),
    "mlp": (BINARY, 100_000),
    "torch": (f'{BINARY}\npackage = "risknet:build"\n[training]\nrounds = 10', 100_000),
    "multitask": ('smiles = "smiles"\ntargets = ["ames", "herg"]', 20_000),
    "next_word": ('words_file = "words.txt"', 50_000),
}
SMALL = 2000


def table(kind, count, rng):
    if kind in ("multitask", "next_word"):
        wanted = ["smiles", "ames", "herg"] if kind == "multitask" else ["text"]
        files = sorted((EXAMPLES / kind / "silos").glob("ph*.csv"))
        rows = pl.concat(pl.read_csv(file, columns=wanted) for file in files)
        return rows[rng.integers(0, rows.height, count)]
    x = rng.normal(size=(count, len(COLUMNS))).round(3)
    signal = 0.5 * x[:, 0] - 0.3 * x[:, 1] + 0.3 * x[:, 2] * x[:, 3]
    return pl.DataFrame(x, COLUMNS).with_columns(
        linear=(signal + rng.normal(size=count)).round(3),
        logistic=(rng.logistic(size=count) < signal).astype(int),
        poisson=rng.poisson(np.exp(signal / 2)),
        time=np.ceil(365 * rng.exponential(np.exp(-signal))),
        event=rng.integers(0, 2, count),
    )


def write(folder, kind, count):
    silos, rng = folder / "silos", np.random.default_rng(0)
    shutil.rmtree(folder, ignore_errors=True)
    silos.mkdir(parents=True)
    for i in range(4):
        table(kind, count // 4, rng).write_csv(silos / f"s{i}.csv")
        (silos / f"s{i}.toml").write_text(
            f'name = "s{i}"\n[tables.t]\npath = "s{i}.csv"\n[policy]\npackages = ["risknet"]\n'
        )
    shutil.copy(EXAMPLES / "next_word" / "words.txt", folder)
    features = "" if kind in ("multitask", "next_word", "survival") else FEATURES
    features = features or "[features]\n"
    if kind in ("describe", "survival"):
        features += "logistic = [0, 1]\n"
    model = f'[model]\nkind = "{"logistic" if kind == "private" else kind}"\n{KINDS[kind][0]}\n'
    (folder / "study.toml").write_text(f'name = "{kind}-{count}"\ntable = "t"\n{features}{model}')
    return folder / "study.toml", silos


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = str(EXAMPLES / "pytorch" / "risknet")  # for the worker of `up` too
    with tempfile.TemporaryDirectory() as name, up(home := Path(name) / "home"):
        os.environ["COSILO_HOME"] = str(home)
        print("| Kind | Rows | Command, s | API, s | Pooled, s | Command / pooled |")
        print("|---|--:|--:|--:|--:|--:|")
        for kind in args.kinds:
            for count in (SMALL, KINDS[kind][1]):
                study, silos = write(Path(name) / "study", kind, count)
                command = seconds(COSILO, "run", study, "--silos", silos)
                began = time.perf_counter()
                cosilo.run(study, silos, quiet=True)
                api = time.perf_counter() - began
                pooled = seconds(sys.executable, Path(__file__).with_name("pooled.py"), kind, silos)
                times = " | ".join(f"{t:.1f}" for t in (command, api, pooled, command / pooled))
                print(f"| {kind} | {count:,} | {times} |", flush=True)


if __name__ == "__main__":
    main()
