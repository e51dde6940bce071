"""Exact logistic regression against statsmodels on the pooled rows, and how it grows with rows.

    python benchmarks/newton.py [--rows 1000000] [--features 50] [--growth 10000000]

Both start from rows in memory. The silos take turns in one process, so the time is that of all of
them together, with every phase from counting to evaluation. The last line is JSON.
"""

import argparse
import json
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import polars as pl

from cosilo.learning.cells.columns import ROW, UNIT
from cosilo.learning.driver import fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.outcome import Outcome
from cosilo.learning.method.rows import Rows
from cosilo.learning.method.study import AnalysisSettings

SILOS = 4


def table(rows: int, features: int, seed: int) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    columns = {f"x{j}": rng.normal(0.1 * seed, 1, rows) for j in range(features)}
    eta = sum((-1) ** j * 0.2 * x for j, x in enumerate(columns.values())) - 1
    target = {"y": (rng.logistic(eta) > 0) * 1.0, ROW: np.arange(rows), UNIT: np.arange(rows)}
    return pl.DataFrame(columns | target)


def federated(tables: list[pl.DataFrame]) -> tuple[float, Outcome]:
    features = dict.fromkeys(tables[0].columns[:-3], "number")
    model = {"kind": "logistic", "target": "y"}
    analysis = AnalysisSettings.model_validate({"features": features, "model": model})
    method = method_for(analysis, Agreement(len(tables), len(tables), min_silos=1))
    silos = [Rows(f"silo{i}", rows, rows.clear()) for i, rows in enumerate(tables)]
    start = time.perf_counter()
    result, _ = fit_here(method, silos)
    return time.perf_counter() - start, result.outcome


def against_statsmodels(rows: int, features: int) -> dict[str, float]:
    import statsmodels.api as sm

    tables = [table(rows, features, seed) for seed in range(SILOS)]
    seconds, outcome = federated(tables)
    pooled = pl.concat(tables)
    x = pooled.select(pl.lit(1.0), pl.exclude("y", ROW, UNIT)).to_numpy()
    y = pooled["y"].to_numpy()
    del tables, pooled
    start = time.perf_counter()
    fit = sm.Logit(y, x).fit(disp=False)  # several times faster than its GLM
    errors, theirs = fit.bse, time.perf_counter() - start
    estimates = [row["estimate"] for row in outcome.coefficients.values()]
    return {
        "cosilo_s": seconds,
        "statsmodels_s": theirs,
        "ratio": seconds / theirs,
        "gap_in_standard_errors": float(np.abs((estimates - fit.params) / errors).max()),
    }


def one_silo(rows: int, features: int) -> dict[str, float]:
    seconds, _ = federated([table(rows, features, 0)])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"rows": rows, "s_per_million": 1e6 * seconds / rows, "bytes_per_row": peak / rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="in each of four silos")
    parser.add_argument("--features", type=int, default=50)
    parser.add_argument("--growth", type=int, default=10_000_000, help="most rows in one silo")
    given = parser.parse_args()
    sizes = [given.growth // 10, given.growth // 3, given.growth] if given.growth else []
    # A new process for each, so that peak memory is its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        compared = pool.submit(against_statsmodels, given.rows, given.features).result()
        growth = [pool.submit(one_silo, rows, given.features).result() for rows in sizes]
    print(json.dumps(compared | {"growth": growth}))


if __name__ == "__main__":
    main()
