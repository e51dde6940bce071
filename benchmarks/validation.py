"""Cross-validation and kind `validate` on real sites, beside the pooled rows.

    python benchmarks/validation.py DATA [SET ...]

DATA has a folder a set, with a CSV file a site and a reference.json. The pooled answers are
scikit-learn's on the same folds, and R's (pROC, glm, survival) for a stated model.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from sklearn import linear_model, metrics, model_selection

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from consortium import Archives

from cosilo.learning.cells.columns import UNIT
from cosilo.learning.folds.assignment import dealt

BINARY = """
d <- read.csv(commandArgs(TRUE)); p <- plogis(d$eta)
r <- pROC::roc(d$y, d$eta, direction = "<", quiet = TRUE); ci <- pROC::ci.auc(r)
s <- coef(summary(glm(y ~ eta, binomial, d)))[2, ]
i <- coef(summary(glm(y ~ offset(eta), binomial, d)))[1, ]
se <- sqrt(pROC::var(r)); b <- (d$y - p)^2
cat("auroc", ci[2], se, "auroc_ci_low", ci[1], se, "auroc_ci_high", ci[3], se,
    "calibration_slope", s[1:2], "calibration_intercept", i[1:2],
    "brier", mean(b), sd(b) / sqrt(nrow(d)))
"""
NUMBERS = """
d <- read.csv(commandArgs(TRUE)); e <- d$y - d$mean; n <- nrow(d)
cat("calibration_slope", coef(summary(lm(y ~ mean, d)))[2, 1:2],
    "calibration_intercept", mean(e), sd(e) / sqrt(n),
    "rmse", sqrt(mean(e^2)), sd(e^2) / sqrt(n * mean(e^2)) / 2)
"""
SURVIVAL = """
library(survival); d <- read.csv(commandArgs(TRUE))
c <- concordance(Surv(time, y) ~ eta + strata(silo), d, reverse = TRUE)
s <- coef(summary(coxph(Surv(time, y) ~ eta + strata(silo), d)))
cat("c_index", c$concordance, sqrt(c$var), "calibration_slope", s[1], s[3])
"""
FAMILIES = {"binomial": "logistic", "gaussian": "linear", "poisson": "poisson", "cox": "cox"}


class Sites:
    def __init__(self, folder):
        self.about = about = json.loads((folder / "reference.json").read_text())
        self.family = FAMILIES[about["family"]]
        self.outcome = about["target"] or about["event"]
        roles = (f'{key} = "{about[key]}"\n' for key in ("target", "time", "event") if about[key])
        self.roles, self.frames = "".join(roles), {}
        columns = dict.fromkeys(about["numeric"], "number") | about["categorical"]
        lines = (f'"{name}" = {json.dumps(kind)}\n' for name, kind in columns.items())
        self.features = "[features]\n" + "".join(lines)
        for site in about["sites"]:
            files = (
                file for end in ("", ".test") if (file := folder / f"{site}{end}.csv").exists()
            )
            read = (pl.read_csv(file, infer_schema=False, null_values="?") for file in files)
            self.frames[site] = pl.concat(read)

    def run(self, model):
        """The metrics, the pooled rows that were used, and their terms."""
        with tempfile.TemporaryDirectory() as folder:
            archives = Archives(Path(folder), self.frames, "[policy]\nmin_rows = 0")
            outcome = archives.run(f"{self.features}[model]\n{self.roles}{model}").outcome
        pooled = pl.concat(
            own["s"].train.with_columns(silo=silo, fold=dealt(own["s"], [self.outcome], 5))
            for silo, own in enumerate(archives.rows.values())
        )
        terms = {name: pooled[name] for name in self.about["numeric"]}
        for name, levels in self.about["categorical"].items():
            terms |= {f"{name}={v}": pooled[name] == i for i, v in enumerate(levels) if i}
        return outcome, pooled.drop(UNIT), pl.DataFrame(terms).cast(pl.Float64)


def in_r(script, frame):
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        frame.write_csv(file.name)
        words = subprocess.check_output(["Rscript", "-e", script, file.name], text=True).split()
    return {words[i]: (float(words[i + 1]), float(words[i + 2])) for i in range(0, len(words), 3)}


def report(title, found, expected, prefix=""):
    print(title)
    for name, (value, error) in expected.items():
        own = found[prefix + name]
        print(f"  {name:24}{own:10.4g}{value:12.5g}{abs(own - value) / error:8.3f} errors")


def cross_validated(sites, folds):
    outcome, pooled, terms = sites.run(f'kind = "logistic"\n[validation]\nfolds = {folds!r}')
    split = model_selection.PredefinedSplit(pooled["silo" if folds == "silo" else "fold"])
    exact = linear_model.LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10)
    x, y = terms.to_numpy(), pooled[sites.outcome].to_numpy()
    eta = model_selection.cross_val_predict(exact, x, y, cv=split, method="decision_function")
    expected = in_r(BINARY, pl.DataFrame({"y": y, "eta": eta}))
    assert abs(expected["auroc"][0] - metrics.roc_auc_score(y, eta)) < 1e-6
    report(f" folds = {folds!r}", outcome.metrics, expected, "cv_")


def stated(sites):
    """The model is the pooled one with two digits, as a paper would print it."""
    outcome, *_ = sites.run(f'kind = "{sites.family}"\nridge = 0.01')
    model = {name: float(f"{c['estimate']:.2g}") for name, c in outcome.coefficients.items()}
    lines = "".join(f'"{name}" = {value}\n' for name, value in model.items())
    text = f'kind = "validate"\nfamily = "{sites.family}"\n[model.coefficients]\n{lines}'
    outcome, pooled, terms = sites.run(text)
    eta = terms.to_numpy() @ [model[name] for name in terms.columns] + model.get("Intercept", 0)
    means = np.exp(eta) if sites.family == "poisson" else eta
    rows = pooled.select("silo", y=pooled[sites.outcome], eta=eta.round(10), mean=means)
    if sites.family == "cox":
        rows = rows.with_columns(time=pooled[sites.about["time"]])
    script = {"logistic": BINARY, "cox": SURVIVAL}.get(sites.family, NUMBERS)
    report(
        f" validate, {outcome.rows:,} rows {outcome.notes[1:]}", outcome.metrics, in_r(script, rows)
    )


if __name__ == "__main__":
    usual = "heart_uci", "gusto", "ist", "california_housing", "rand_hie", "ncctg_lung", "tcga_brca"
    for name in sys.argv[2:] or usual:
        print(name)
        stated(sites := Sites(Path(sys.argv[1]) / name))
        for folds in (5, "silo") if sites.family == "logistic" else ():
            cross_validated(sites, folds)
