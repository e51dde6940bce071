"""Imputation against R's mice, and random sites against lme4, on the pooled rows.

    python benchmarks/imputation.py agreement
    python benchmarks/imputation.py time [ROWS [CHAINS]]

The first uses real sets of R's, and the second 200,000 made-up rows. Methods run in this process,
so their processor time is that of all the silos together. It needs Rscript with mice and lme4.
To save minutes, mice can make only so many CHAINS, beside cosilo's twenty.
"""

import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from federation import fit
from simulations import IMPUTED, confounded

IMPUTE = '{ missing = "impute" }'
COX = 'kind = "cox", time = "time", event = "dead"'
# By set: R's rows, the features, the model, and R's model.
SETS = {
    "lung": (
        "with(survival::lung, data.frame(time, dead = status - 1, age, sex,"
        " karno = pat.karno, meal = meal.cal, loss = wt.loss))",
        {"age": '"number"', "sex": '"number"'} | dict.fromkeys(["karno", "meal", "loss"], IMPUTE),
        COX,
        "coxph(Surv(time, dead) ~ age + sex + karno + meal + loss + strata(site))",
    ),
    "pbc": (
        "with(survival::pbc, data.frame(dead = 1 * (status == 2), age, bili = log(bili), hepato,"
        " chol, copper, stage = factor(pmax(stage, 2))))",
        {"age": '"number"', "bili": '"number"'}
        | dict.fromkeys(["hepato", "chol", "copper"], IMPUTE)
        | {"stage": '{ levels = [2, 3, 4], missing = "impute" }'},
        'kind = "logistic", target = "dead"',
        "glm(dead ~ age + bili + factor(hepato) + chol + copper + stage, family = binomial)",
    ),
    "airquality": (
        "with(airquality, data.frame(Temp, Wind, Ozone, Solar = Solar.R))",
        {"Wind": '"number"', "Ozone": IMPUTE, "Solar": IMPUTE},
        'kind = "linear", target = "Temp"',
        "lm(Temp ~ Wind + Ozone + Solar)",
    ),
}
MICE = """
if ("hepato" %in% names(d)) d$hepato <- factor(d$hepato)
if ("time" %in% names(d)) d$hazard <- nelsonaalen(d, time, dead)
uses <- make.predictorMatrix(d); uses[, colnames(uses) %in% c("time", "site")] <- 0
imputed <- mice(d, m = 100, predictorMatrix = uses, seed = 1, printFlag = FALSE)
write.csv(summary(pool(with(imputed, {})))[c("estimate", "std.error")], row.names = FALSE)
"""


def r(code: str) -> str:
    code = f"suppressMessages({{library(mice); library(survival)}})\n{code}"
    return subprocess.run(
        ["Rscript", "-e", code], stdout=subprocess.PIPE, check=True
    ).stdout.decode()


def agreement() -> None:
    for name, (rows, features, model, formula) in SETS.items():
        load = f"d <- {rows}; d$site <- seq_len(nrow(d)) %% 3\n"
        frame = pl.read_csv(io.StringIO(r(load + "write.csv(d, na = '', row.names = FALSE)")))
        estimates, errors = pl.read_csv(io.StringIO(r(load + MICE.format(formula)))).to_numpy().T
        study = "".join(f"features.{name} = {feature}\n" for name, feature in features.items())
        study += f"model = {{ {model}, imputations = 100 }}"
        found = fit(study, frame.partition_by("site"))[2].coefficients.values()
        own, spread = (np.array([row[key] for row in found]) for key in ("estimate", "std_error"))
        print(f"{name}: mice has {estimates.round(6)} with errors {errors.round(6)}")
        print(f"  gaps in errors {((own - estimates) / errors).round(2)}")
        print(f"  ratios of errors {(spread / errors).round(2)}", flush=True)


def timed(rows: int = 200_000, chains: int = 20) -> None:
    model = "y ~ treated + other + age + smoker + stage"
    imputed = f"mice(d[names(d) != 'site'], {chains}, printFlag = FALSE)"
    mice = f"pool(with({imputed}, glm({model}, binomial)))"
    lme4 = f"lme4::glmer({model} + (1 | site), d, binomial)"
    cases = {"mice": ([*IMPUTED], "", mice), "lme4": ([], 'site = "random"', lme4)}
    for peer, (missing, more, call) in cases.items():
        rng = np.random.default_rng(0)
        study, frame, _ = confounded("logistic", missing, rng, rows, more=more)
        site = np.arange(rows) % 10
        site = np.where(frame["y"].to_numpy() & (rng.random(rows) < 0.2), site // 2, site)
        frame = frame.drop("id").with_columns(pl.col("y").cast(pl.Int8), site=site)
        start = time.process_time()
        fit(study, frame.partition_by("site"))
        own = time.process_time() - start
        print(f"cosilo takes {own:.1f} s, ", end="", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            frame.write_csv(file := Path(folder) / "rows.csv")
            load = f"d <- read.csv('{file}', na.strings = '', stringsAsFactors = TRUE)"
            theirs = float(r(f"{load}; d$smoker <- factor(d$smoker); cat(system.time({call})[1])"))
        print(f"and {peer} {theirs:.1f} s: a share of {own / theirs:.2f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["time"]:
        timed(*map(int, sys.argv[2:]))
    else:
        agreement()
