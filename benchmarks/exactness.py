"""How far federated regressions are from the pooled fits of real multi-site data.

    python benchmarks/exactness.py DATA

DATA has a folder a data set, with `<site>.csv`, perhaps `<site>.test.csv`, and a reference.json.
Methods run in this process, with a policy that allows small sites and cells.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from cosilo.learning.cells.columns import ROW, UNIT, exactly
from cosilo.learning.driver import fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import Method, method_for
from cosilo.learning.method.outcome import Outcome
from cosilo.learning.method.rows import Rows
from cosilo.learning.method.study import AnalysisSettings

KINDS = {"gaussian": "linear", "binomial": "logistic", "poisson": "poisson", "cox": "cox"}
RIDGE = 0.1  # the penalty of the pooled reference
Reference = dict[str, Any]
Units = dict[str, tuple[float, float]]  # a column's factor and shift


def read(path: Path, reference: Reference, method: Method, units: Units) -> pl.DataFrame:
    cells = pl.read_csv(path, infer_schema=False, null_values=reference["null_values"])
    columns = []
    for column in method.columns():
        text = exactly(column.name)
        if column.levels:
            codes = {level: code for code, level in enumerate(column.levels)}
            columns.append(text.str.strip_suffix(".0").replace_strict(codes, return_dtype=pl.Int32))
        else:
            factor, shift = units.get(column.name, (1, 0))
            columns.append(text.cast(pl.Float64) * factor + shift)
    return cells.select(columns).drop_nulls().with_row_index(ROW).with_row_index(UNIT)


def fit(
    folder: Path, reference: Reference, units: Units, strategy: str = "newton", **options: Any
) -> Outcome:
    roles = {key: reference[key] for key in ("target", "time", "event") if reference[key]}
    analysis = AnalysisSettings.model_validate(
        {
            "features": dict.fromkeys(reference["numeric"], "number") | reference["categorical"],
            "model": {"kind": KINDS[reference["family"]]} | roles | options,
            "training": {"strategy": strategy},
        }
    )
    sites = reference["sites"]
    method = method_for(analysis, Agreement(len(sites), len(sites), min_cell=1))
    silos = []
    for site in sites:
        train = read(folder / f"{site}.csv", reference, method, units)
        held = folder / f"{site}.test.csv"
        test = read(held, reference, method, units) if held.exists() else train.clear()
        silos.append(Rows(site, train, test))
    return fit_here(method, silos)[0].outcome


def gaps(outcome: Outcome, pooled: Reference, units: Units) -> tuple[float, float]:
    """The largest gap of an estimate, in standard errors, and of a standard error, relatively."""
    found, estimates, errors = outcome.coefficients, [], []
    for name, expected in pooled["coef"].items():
        estimate, factor = found[name]["estimate"], units.get(name, (1, 0))[0]
        shifted = name == "Intercept" and bool(units)
        if shifted:  # its standard error then needs covariances that the reference lacks
            estimate += sum(found[column]["estimate"] * by for column, (_, by) in units.items())
        estimates.append(abs(estimate * factor - expected) / pooled["se"][name])
        if "std_error" in found[name] and not shifted:
            errors.append(abs(found[name]["std_error"] * factor / pooled["se"][name] - 1))
    return max(estimates), max(errors, default=np.nan)


def headline(outcome: Outcome) -> str:
    wanted = ("accuracy_silo_mean", "auroc", "r2", "c_index", "c_index_silo_mean")
    keys = [f"test_{name}" for name in wanted if f"test_{name}" in outcome.metrics]
    return "  ".join(f"{key} {outcome.metrics[key]:.4f}" for key in keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    worst = np.zeros(2)
    print(f"{'set':20}{'fit':18}{'estimates':>10}{'errors':>10}")
    for path in sorted(parser.parse_args().data.glob("*/reference.json")):
        folder, reference = path.parent, json.loads(path.read_text())
        if reference["family"] not in KINDS:
            continue
        numbers = reference["numeric"]
        extremes: Units = dict(zip(numbers, [(1, 1e6), (1e9, 0), (1e-6, 0)], strict=False))
        for name, pooled in reference["fits"].items():
            if name.startswith("unstratified"):
                continue
            options = {"ties": pooled["ties"]} if pooled["ties"] else {}
            runs: list[tuple[str, Units, str]] = [
                ("exact", {}, "newton"),
                ("rescaled", extremes, "newton"),
                ("fedavg", {}, "fedavg"),
            ]
            for label, units, strategy in runs:
                outcome = fit(folder, reference, units, strategy, **options)
                gap = gaps(outcome, pooled, units)
                worst = np.maximum(worst, gap) if strategy == "newton" else worst
                how = f"{label} {pooled['ties'] or ''}"
                print(f"{folder.name:20}{how:18}{gap[0]:10.1e}{gap[1]:10.1e}  {headline(outcome)}")
        if features := reference["evaluation"].get("ridge_cox_features"):
            outcome = fit(folder, reference | {"numeric": features}, {}, ridge=RIDGE)
            print(f"{folder.name:20}{f'ridge {RIDGE}':38}  {headline(outcome)}")
    print(json.dumps({"estimates_in_standard_errors": worst[0], "standard_errors": worst[1]}))


if __name__ == "__main__":
    main()
