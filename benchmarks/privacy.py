"""Score against epsilon, with default settings: python benchmarks/privacy.py DATA [SET...]

Each cell is the mean, over several runs, of the released model's true score on the test files.
The bounds are round physiological or physical limits, not the ranges of the data.

With `--study FILE`, DATA is instead a folder of silos: NAME.csv and NAME.test.csv for each. It
then prints how often that study's stated intervals cover the true scores, and its mean prediction.
"""

import argparse
import json
import tomllib
from pathlib import Path

import numpy as np
import polars as pl

from cosilo.learning.cells.columns import ROW, UNIT
from cosilo.learning.driver import fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.rows import Rows
from cosilo.learning.method.study import AnalysisSettings, Study

EPSILONS = (0.1, 0.25, 0.5, 1, 2, 4, 8)
KINDS = {"binomial": "logistic", "gaussian": "linear", "poisson": "poisson"}
# For each set: delta, the metric, and the bounds of the numbers that are not 0 or 1.
SETS = {
    "gusto": (1e-6, "auroc", {
        "age": (0, 110), "sysbp": (0, 300), "pulse": (0, 250), "height": (100, 220),
        "weight": (30, 220), "ste": (0, 12),
    }),
    "heart_flamby": (1e-4, "accuracy_silo_mean", {
        "age": (0, 110), "trestbps": (0, 250), "chol": (0, 700), "thalach": (50, 220),
        "oldpeak": (-3, 7),
    }),
    "ist": (1e-6, "auroc", {"AGE": (0, 110), "RSBP": (50, 300), "RDELAY": (0, 48)}),
    "california_housing": (1e-6, "r2", {
        "longitude": (-125, -114), "latitude": (32, 42), "housing_median_age": (0, 100),
        "total_rooms": (0, 50_000), "total_bedrooms": (0, 10_000), "population": (0, 50_000),
        "households": (0, 10_000), "median_income": (0, 20), "median_house_value": (0, 600_000),
    }),
}  # fmt: skip


def read(columns, file, first):
    cells = pl.read_csv(file, infer_schema=False)
    typed = cells.select(
        pl.col(c.name).replace_strict(c.levels, range(len(c.levels)), return_dtype=pl.Int32)
        if c.levels
        else pl.col(c.name).cast(pl.Float64)
        for c in columns
    )
    numbered = typed.with_row_index(ROW, first).with_columns(pl.col(ROW).alias(UNIT))
    return numbered.drop_nulls([c.name for c in columns if c.required])


def silo(method, folder, site):
    train, test = read(method.columns(), folder / f"{site}.csv", 0), folder / f"{site}.test.csv"
    return Rows(
        site, train, read(method.columns(), test, 10**9) if test.exists() else train.clear()
    )


def fitted(method, silos):
    """The released model's true metrics, and the run's result."""
    result, _ = fit_here(method, [Rows(silo.silo, silo.train, silo.test) for silo in silos])
    sums = [method.score(result.model, silo.test) for silo in silos]
    return method.metrics({name: sum(each[name] for each in sums) for name in sums[0]}), result


def coverage(study, folder, runs):
    sites = sorted(file.name.removesuffix(".test.csv") for file in folder.glob("*.test.csv"))
    (analysis,) = Study.model_validate(tomllib.loads(study.read_text())).parts().values()
    method = method_for(analysis, Agreement(len(sites), len(sites)))
    silos = [silo(method, folder, site) for site in sites]
    scored, found, means = pl.concat([each.test for each in silos]), [], []
    for _ in range(runs):
        true, result = fitted(method, silos)
        for row in result.outcome.tables["noise"]:
            found.append(row | {"true": true[row["metric"].removeprefix("test_")]})
        means.append(method.predict(result.model, scored)[:, -1].mean())
    covered = pl.col("true").is_between("ci_low", "ci_high").sum().alias("covered")
    medians = pl.col("true", "value", "ci_low", "ci_high").median()
    print(pl.DataFrame(found).group_by("metric", maintain_order=True).agg(covered, medians))
    print(f"Medians of {runs} runs. Mean prediction {np.mean(means):.4g}, sd {np.std(means):.2g}.")


class Federation:
    def __init__(self, folder, kind=None):
        self.reference = about = json.loads((folder / "reference.json").read_text())
        self.delta, self.metric, bounds = SETS[folder.name]
        self.bounds = dict.fromkeys(about["numeric"], (0, 1)) | bounds
        self.features = dict.fromkeys(about["numeric"], "number") | about["categorical"]
        self.model = {"kind": kind or KINDS[about["family"]], "target": about["target"]}
        if kind and about["family"] != "binomial":
            self.model["task"] = "regression"
        self.silos = [silo(self.method(None), folder, site) for site in about["sites"]]

    def method(self, privacy):
        analysis = AnalysisSettings(features=self.features, model=self.model, privacy=privacy)
        sites = len(self.reference["sites"])
        return method_for(analysis, Agreement(sites, sites, min_cell=0))

    def run(self, epsilon, trust="shared"):
        privacy = {"epsilon": epsilon, "delta": self.delta, "bounds": self.bounds, "trust": trust}
        true, result = fitted(self.method(privacy if epsilon else None), self.silos)
        return true, result.outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sets", nargs="*", default=["gusto", "heart_flamby"])
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--kind", choices=["mlp", "trees"])
    parser.add_argument("--epsilons", type=float, nargs="+", default=EPSILONS)
    parser.add_argument("--study", type=Path)
    given = parser.parse_args()
    if given.study:
        coverage(given.study, given.data, given.runs)
        return
    print("| Set, metric | Trust |", " | ".join(f"{e:g}" for e in given.epsilons), "| No noise |")
    print("|---" * (len(given.epsilons) + 3) + "|")
    remarks = []
    for name in given.sets:
        federation = Federation(given.data / name, given.kind)
        metric = federation.metric
        plain = federation.run(None)[0][metric]
        for trust in ("shared", "none"):
            cells = []
            for epsilon in given.epsilons:
                runs = [federation.run(epsilon, trust) for _ in range(given.runs)]
                true = np.array([metrics[metric] for metrics, _ in runs])
                cells.append(f"{true.mean():.3f}")
                if epsilon == 1 and trust == "shared":
                    told = np.array([run.metrics.get(f"test_{metric}", np.nan) for _, run in runs])
                    remarks.append(
                        f"{name} at epsilon 1: a run's true score has sd {true.std():.3f}; the "
                        f"reported one is off by {np.mean(told - true):+.3f}, "
                        f"sd {np.std(told - true):.3f}"
                    )
            print(f"| {name}, {metric} | {trust} |", " | ".join(cells), f"| {plain:.3f} |")
    print("", *remarks, sep="\n")


if __name__ == "__main__":
    main()
