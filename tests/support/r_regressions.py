"""R's fits of generated patients. Running this file makes r_regressions.json again, and needs R."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pooled import column, patients

FILE = Path(__file__).with_suffix(".json")
SCRIPT = """
suppressMessages({library(lme4); library(MASS); library(brglm2); library(sandwich)})
d <- read.csv(file("stdin"))
d$grade <- factor(d$grade)
f <- function(y, more = "") as.formula(paste(y, "~ age + dose + arm", more))
say <- function(name, m, more = NULL) {
  s <- coef(summary(m))
  for (v in list(s[, 1], s[, 2], more)) cat(name, format(v, digits = 12), fill = 999)
}
mixed <- function(name, m) {
  under <- function(a) sum(predict(m, transform(d, arm = factor(a, c("a", "b", "c"))), type = "r"))
  say(name, m, c(sqrt(VarCorr(m)$site[1]), under("b") / under("a")))
}
tight <- glmerControl("bobyqa", optCtrl = list(rhoend = 1e-10))
mixed("linear", lmer(f("linear", "+ (1 | site)"), d))
mixed("logistic", glmer(f("logistic", "+ (1 | site)"), d, binomial, tight, nAGQ = 21))
counts <- f("poisson", "+ offset(log_years) + (1 | site)")
mixed("poisson", glmer(counts, d, poisson, tight, nAGQ = 21))
clustered <- function(m, ...) sqrt(diag(vcovCL(m, d$patient, ...)))
m <- glm.nb(f("poisson", "+ offset(log_years)"), d)
say("negative_binomial", m, c(m$theta, clustered(m, type = "HC1")))
m <- polr(f("grade"), d, Hess = TRUE, control = list(reltol = 1e-14))
say("ordinal", m, clustered(m))
say("firth", glm(f("separated"), binomial, d, method = brglmFit, type = "AS_mean", epsilon = 1e-9))
"""


def unlike_sites():
    """Eight sites that differ in their outcomes, one of them with three rows."""
    data, rng = patients(600), np.random.default_rng(1)
    site = np.append(rng.choice(7, 597, p=np.arange(1, 8) / 28), [7, 7, 7])
    eta = rng.normal(0, 0.7, 8)[site] + 0.04 * (data.age - 55) + 0.7 * (data.arm == "b")
    logistic = (rng.logistic(eta) > 0) * 1.0
    return data.assign(
        site=site,
        patient=1000 * site + data.patient % 40,
        age=(data.age - 55) / 10,
        dose=data.dose - 2.7,
        linear=50 + 10 * (eta + rng.normal(size=600)),
        logistic=logistic,
        poisson=rng.poisson(data.years * np.exp(eta)) * 1.0,
        grade=np.digitize(rng.logistic(eta), [-1, 0, 1.5]),
        separated=logistic * (data.arm != "c"),
    )


def answer(name):
    """The estimates, their errors, and whatever else the script says of the model."""
    return [np.array(values) for values in json.loads(FILE.read_text())[name]]


def assert_as_in_r(outcome, estimates, errors):
    assert np.abs((column(outcome) - estimates) / errors).max() < 1e-3
    assert column(outcome, "std_error") == pytest.approx(errors, rel=1e-3)


if __name__ == "__main__":
    rows, found = unlike_sites().to_csv(), {}
    printed = subprocess.check_output(["Rscript", "-e", SCRIPT], input=rows, text=True)
    for name, *values in (line.split() for line in printed.splitlines()):
        found.setdefault(name, []).append([float(v) for v in values if v != "NULL"])
    FILE.write_text(json.dumps(found, indent=1) + "\n")
