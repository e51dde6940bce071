"""Time every kind of model on four enrolled silos, beside a library on the pooled rows.

    uv run python benchmarks/kinds.py [KIND ...] [--sizes small large]

Every figure is from CSV files to the result, under the default policy. "Command" and "Pooled" are
whole processes, and "API" is a call of `cosilo.run` in a Python that has made one before. Each run
has patients of its own, so each is a first release. The silos have run each kind once before.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from federation import approve, enrolled
from startup import COSILO, seconds

import cosilo

EXAMPLES = Path(cosilo.__file__).parent / "examples"
SILOS = [f"s{i}" for i in range(4)]
NUMBERS = [f"x{i}" for i in range(14)]
LEVELS = {
    "xward": ["icu", "medical", "surgical"],
    "xsmoking": ["current", "former", "never"],
    "xstage": ["I", "II", "III"],
}
FEATURES = "".join(f'{name} = "number"\n' for name in NUMBERS)
FEATURES += "".join(f"{name} = {levels}\n" for name, levels in LEVELS.items())
BOUNDS = ", ".join(f"{name} = [-5, 5]" for name in NUMBERS)
BINARY = 'task = "binary"\ntarget = "logistic"'
PUBLISHED = 'family = "logistic"\ncoefficients = { Intercept = 0, x0 = 0.5, x1 = -0.3 }'
PROPENSITY = f'treatment = "logistic"\npropensity = {{ features = {NUMBERS}, estimand = "ate" }}'


def case(kind, model, large, features=FEATURES):
    return f'[features]\n{features}[model]\nkind = "{kind}"\n{model}\n', large


# The study of each, and the rows of its large input.
CASES = {
    "linear": case("linear", 'target = "linear"', 2_000_000),
    "logistic": case("logistic", 'target = "logistic"', 2_000_000),
    "poisson": case("poisson", 'target = "poisson"', 2_000_000),
    "negative_binomial": case("negative_binomial", 'target = "poisson"', 400_000),
    "ordinal": case("ordinal", 'target = "grade"', 100_000, f"{FEATURES}grade = [0, 1, 2, 3]\n"),
    "cox": case("cox", 'time = "time"\nevent = "event"', 400_000),
    "mixed": case("linear", 'target = "linear"\nsite = "random"', 400_000),
    "imputed": case(
        "logistic",
        'target = "logistic"',
        100_000,
        FEATURES + 'xlab = { missing = "impute" }\nxscore = { missing = "impute" }\n',
    ),
    "weighted": case(
        "linear", f'target = "linear"\n{PROPENSITY}', 2_000_000, "logistic = [0, 1]\n"
    ),
    "validate": case(
        "validate", f'target = "logistic"\n{PUBLISHED}', 2_000_000, 'x0 = "number"\nx1 = "number"\n'
    ),
    "describe": case("describe", 'by = "logistic"', 2_000_000, f"{FEATURES}logistic = [0, 1]\n"),
    "survival": case(
        "survival",
        'time = "time"\nevent = "event"\nby = "logistic"',
        2_000_000,
        "logistic = [0, 1]\n",
    ),
    "private": case(
        "logistic",
        f'target = "logistic"\n[privacy]\nepsilon = 1\ndelta = 1e-7\nbounds = {{{BOUNDS}}}',
        2_000_000,
    ),
    "trees": case("trees", BINARY, 1_000_000),
    "mlp": case("mlp", BINARY, 100_000),
    "torch": case(
        "torch", f'{BINARY}\npackage = "risknet:build"\n[training]\nrounds = 10', 100_000
    ),
    "multitask": case("multitask", 'smiles = "smiles"\ntargets = ["ames", "herg"]', 20_000, ""),
    "next_word": case("next_word", 'words_file = "words.txt"', 50_000, ""),
}
SMALL = 2000


def table(kind, count, rng):
    if kind in ("multitask", "next_word"):
        wanted = ["smiles", "ames", "herg"] if kind == "multitask" else ["text"]
        files = sorted((EXAMPLES / kind / "silos").glob("ph*.csv"))
        rows = pl.concat(pl.read_csv(file, columns=wanted) for file in files)
        return rows[rng.integers(0, rows.height, count)]
    x = 0.9 * rng.normal(size=(count, len(NUMBERS) + 2)) + 0.4 * rng.normal(size=(count, 1))
    x[:, 4:7] = np.exp(x[:, 4:7] / 2)
    x[:, 7:9] = x[:, 7:9].round()
    signal = 0.5 * x[:, 0] - 0.3 * x[:, 1] + 0.3 * x[:, 2] * x[:, 3] + rng.normal(0, 0.2)
    x[:, -2:][rng.random((count, 2)) < 0.2] = np.nan
    rows = pl.DataFrame(x.round(3), [*NUMBERS, "xlab", "xscore"]).fill_nan(None)
    return rows.drop(["xlab", "xscore"] * (kind != "imputed")).with_columns(
        *(
            pl.Series(name, LEVELS[name])[rng.choice(3, count, p=[0.2, 0.5, 0.3])]
            for name in LEVELS
        ),
        linear=(signal + rng.normal(size=count)).round(3),
        logistic=(rng.logistic(size=count) < signal).astype(int),
        poisson=rng.poisson(np.exp(signal / 2) * rng.gamma(3, 1 / 3, count)),
        grade=np.digitize(signal + rng.logistic(size=count), [-1, 0, 1.5]),
        time=np.ceil(365 * rng.exponential(np.exp(-signal))),
        event=rng.integers(0, 2, count),
    )


def configure(folder, tables):
    listed = "".join(
        f'[tables.{name}]\npath = "{name}/SILO.csv"\nother_patients = true\n' for name in tables
    )
    for silo in SILOS:
        text = f'name = "SILO"\n{listed}[policy]\npackages = ["risknet"]\n'
        (folder / f"{silo}.toml").write_text(text.replace("SILO", silo))
    shutil.copy(EXAMPLES / "next_word" / "words.txt", folder)
    return [folder / f"{silo}.toml" for silo in SILOS]


def prepared(folder, files, name, kind, count, rng):
    (folder / name).mkdir()
    for silo in SILOS:
        table(kind, count // len(SILOS), rng).write_csv(folder / name / f"{silo}.csv")
    study = folder / f"{name}.toml"
    study.write_text(f'name = "{name}"\ntable = "{name}"\n{CASES[kind][0]}')
    approve(study, name, files)
    return study


def api(study):
    began = time.perf_counter()
    cosilo.run(study, quiet=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(CASES))
    parser.add_argument("--sizes", nargs="+", default=["small", "large"])
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    paths = os.getenv("PYTHONPATH"), str(EXAMPLES / "pytorch" / "risknet")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    cases = [(kind, size) for kind in args.kinds for size in args.sizes]
    turns = [(way, i) for i in range(args.repeats) for way in ("command", "api")]
    names = [*args.kinds, *(f"{k}-{size}-{way}-{i}" for k, size in cases for way, i in turns)]
    rng, script = np.random.default_rng(0), Path(__file__).with_name("pooled.py")
    with tempfile.TemporaryDirectory() as scratch:
        files = configure(folder := Path(scratch), names)
        with enrolled(folder, files):
            print("| Kind | Rows | Command, s | API, s | Pooled, s | Command ratio | API ratio |")
            print("|---|--:|--:|--:|--:|--:|--:|")
            for kind, size in cases:
                if size == args.sizes[0]:
                    api(prepared(folder, files, kind, kind, SMALL, rng))
                count = SMALL if size == "small" else CASES[kind][1]
                times = {"command": [], "api": [], "pooled": []}
                for way, i in turns:
                    name = f"{kind}-{size}-{way}-{i}"
                    study = prepared(folder, files, name, kind, count, rng)
                    times[way].append(api(study) if way == "api" else seconds(COSILO, "run", study))
                    if way == "api":
                        times["pooled"].append(seconds(sys.executable, script, kind, folder / name))
                    shutil.rmtree(folder / name)
                command, call, pooled = map(statistics.median, times.values())
                shown = (
                    f"{t:.2f}" for t in (command, call, pooled, command / pooled, call / pooled)
                )
                print(f"| {kind} | {count:,} | {' | '.join(shown)} |", flush=True)


if __name__ == "__main__":
    main()
