"""How far survival curves are from those of R's `survfit` and `survdiff` on the pooled rows.

    python benchmarks/survival.py DATA
    python benchmarks/survival.py DATA --rows 2000000

DATA has the folders ist and ncctg_lung, with CSV files by site. Three more sets are generated. It
needs Rscript, with the package survival. Methods run in this process.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from cosilo.learning.cells.columns import ROW, UNIT
from cosilo.learning.driver import fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.outcome import Outcome
from cosilo.learning.method.rows import Rows
from cosilo.learning.method.study import AnalysisSettings

REAL = {"ist": ("TD", "DIED", "RXASP"), "ncctg_lung": ("time", "status", "sex")}
R = """
library(survival)
rows <- read.csv("rows.csv"); curves <- read.csv("curves.csv"); groups <- read.csv("groups.csv")
gaps <- sapply(groups$group, function(label) {
  fit <- survfit(Surv(time, event) ~ 1, rows[paste0("arm=", rows$arm) == label, ],
                 conf.type = "log-log")
  ours <- curves[curves$group == label, ]
  theirs <- summary(fit, times = ours$time)
  medians <- unlist(groups[groups$group == label, c("median", "median_low", "median_high")])
  expected <- summary(fit)$table[c("median", "0.95LCL", "0.95UCL")]
  off <- ifelse(is.na(medians) & is.na(expected), 0, abs(medians / expected - 1))
  c(max(abs(ours$survival - theirs$surv)),
    max(abs(c(ours$ci_low - theirs$lower, ours$ci_high - theirs$upper)), na.rm = TRUE),
    max(abs(ours$at_risk - theirs$n.risk)), max(off))
})
cat(apply(gaps, 1, max), format(survdiff(Surv(time, event) ~ arm, rows)$chisq, digits = 15))
"""


def real(data: Path) -> Iterator[tuple[str, pl.DataFrame]]:
    for name, (days, event, arm) in REAL.items():
        rows = pl.concat(
            pl.read_csv(path, infer_schema=False).select(
                site=pl.lit(path.name.partition(".")[0]),
                time=pl.col(days).cast(pl.Float64),
                event=pl.col(event).cast(pl.Float64),
                arm=arm,
            )
            for path in sorted((data / name).glob("*.csv"))
        )
        yield name, rows.drop_nulls().with_columns(pl.col("arm").rank("dense") - 1)


def generated(size: int) -> Iterator[tuple[str, pl.DataFrame]]:
    rng = np.random.default_rng(0)
    arm, site = rng.integers(0, 2, size), rng.integers(0, 4, size)
    longer = 1 + 0.1 * arm
    sets = {
        "heavy censoring": (rng.exponential(52 * longer), rng.exponential(9 + 4 * arm)),
        "long tails": (rng.lognormal(2, 3, size) * longer, rng.lognormal(4, 3, size)),
        "ties": (np.ceil(rng.exponential(12 * longer)), rng.integers(1, 37, size) * 1.0),
    }
    for name, (death, end) in sets.items():
        columns = {"site": site, "time": np.minimum(death, end), "event": (death <= end) * 1.0}
        yield name, pl.DataFrame(columns | {"arm": arm})


def fit(rows: pl.DataFrame, min_cell: int) -> tuple[Outcome, float]:
    """The outcome, and the seconds that it took."""
    model = {"kind": "survival", "time": "time", "event": "event", "by": "arm"}
    analysis = AnalysisSettings.model_validate({"features": {"arm": [0, 1]}, "model": model})
    rows = rows.with_columns(pl.col("arm").cast(pl.Int32)).with_row_index(ROW).with_row_index(UNIT)
    sites = rows.partition_by("site", include_key=False)
    method = method_for(analysis, Agreement(len(sites), len(sites), min_cell=min_cell))
    silos = [Rows(str(i), site, site.clear()) for i, site in enumerate(sites)]
    began = time.perf_counter()
    return fit_here(method, silos)[0].outcome, time.perf_counter() - began


def gaps(rows: pl.DataFrame, outcome: Outcome) -> list[float]:
    """The largest gaps of survival, band and number at risk; relatively, of medians and test."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows.write_csv(folder / "rows.csv")
        pl.DataFrame(outcome.tables["kaplan_meier"]).write_csv(folder / "curves.csv")
        pl.DataFrame(outcome.tables["groups"]).write_csv(folder / "groups.csv")
        (folder / "compare.R").write_text(R)
        printed = subprocess.check_output(["Rscript", "compare.R"], cwd=folder, text=True)
    *found, chi2 = map(float, printed.replace("NA", "nan").split())
    return [*found, abs(outcome.metrics["train_log_rank_chi2"] / chi2 - 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=20_000, help="of each generated set")
    args = parser.parse_args()
    print("| Set | min_cell | Times | Survival | Band | At risk | Medians | Log-rank | Seconds |")
    print("|---" + "|--:" * 8 + "|")
    for name, rows in (*real(args.data), *generated(args.rows)):
        for min_cell in (5, 1):
            outcome, seconds = fit(rows, min_cell)
            found = " | ".join(f"{gap:.1g}" for gap in gaps(rows, outcome))
            times = len(outcome.tables["kaplan_meier"])
            print(f"| {name} | {min_cell} | {times} | {found} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
