"""How far Cox models and cumulative incidence are from R's `survival` on the pooled rows.

    python benchmarks/hazards.py

The sets are those of R's package, dealt to four silos in turn. It needs Rscript, with the package
survival. Methods run in this process, under the default limits.
"""

import io
import subprocess
from typing import Any

import numpy as np
import polars as pl

from cosilo.core.arrays import nested
from cosilo.learning.cells.columns import ROW, UNIT
from cosilo.learning.driver import fit_here
from cosilo.learning.method import Fit, Method
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.rows import Rows
from cosilo.learning.method.study import AnalysisSettings
from cosilo.learning.model import Model
from cosilo.learning.predict import predict

# Each has `time` and `event`, a number `x`, groups `g` and `s` of 0 and 1, and perhaps `entry`.
SETS = {
    "mgus2": "with(mgus2, data.frame(id, time = ifelse(pstat, ptime, futime), x = age,"
    "event = ifelse(pstat, 1, 2 * death), g = +(sex == 'M'), s = +(dxyr > 1984)))",
    "rotterdam": "with(rotterdam, data.frame(id = pid, time = ifelse(recur, rtime, dtime),"
    "event = ifelse(recur, 1, 2 * death), x = nodes, g = hormon, s = meno))",
    "flchain": "with(flchain[flchain$futime > 0, ], data.frame(id = seq_along(age), entry = age,"
    "time = age + futime / 365.25, event = death, x = kappa, g = +(lambda > 2),"
    "s = +(sex == 'M')))",
    "cgd": "with(cgd, data.frame(id, entry = tstart, time = tstop, event = status, x = age,"
    "g = +(treat == 'rIFN-g'), s = +(inherit == 'autosomal')))",
}
RISK_AT = {"mgus2": [60, 120], "rotterdam": [730, 1825], "flchain": [70, 80], "cgd": [200]}
FIT = """
y <- if (is.null(d$entry)) Surv(d$time, d$event == 1) else Surv(d$entry, d$time, d$event == 1)
m <- coxph(y ~ x + g + strata(site, s), d, cluster = if (anyDuplicated(id)) id else seq_along(id))
d$eta <- drop(scale(cbind(d$x, d$g), scale = FALSE) %*% coef(m))
"""
COX = """data.frame(estimate = c(coef(m), NA), chi2 = cox.zph(m, "identity")$table[, "chisq"],
  std_error = c(sqrt(diag(if (anyDuplicated(d$id)) m$var else m$naive.var)), NA),
  km = cox.zph(m)$table[, "chisq"], c_index = m$concordance[["concordance"]])"""
# The baseline of a patient at the means, given the coefficients: of all rows, and of one silo's.
RISK = """do.call(rbind, lapply(0:1, function(k) data.frame(lapply(list(
  common = d$s == k, own = d$s == k & d$site == 0), function(rows) 1 - summary(survfit(
  coxph(y[rows] ~ eta, d[rows, ], init = 1, iter.max = 0), data.frame(eta = 0)),
  times = times, extend = TRUE)$surv))))"""
# Under the multi-state model, the risks of one silo's patients in a stratum, by the last time.
COMPETING = """{
  d$cell <- paste(d$site, d$s); new <- head(d[d$cell == "0 1", ], 20)
  m <- coxph(Surv(time, factor(event)) ~ x + g + strata(cell), d, id = id, ties = "breslow")
  f <- survfit(m, new[c("x", "g")])[match("0 1", sort(unique(d$cell))), , ]
  data.frame(new[c("x", "g", "s")], risk = f$pstate[findInterval(max(times), f$time), , 2])}"""
INCIDENCE = """{
  f <- summary(survfit(Surv(time, factor(event)) ~ g, d, conf.type = "log-log"), times)
  data.frame(g = +(f$strata == "g=1"), time = f$time, cause = rep(1:2, each = length(f$time)),
  incidence = c(f$pstate[, -1]), ci_low = c(f$lower[, -1]), ci_high = c(f$upper[, -1]))}"""


def in_r(name: str, table: str, before: str = "", times: Any = (0,)) -> pl.DataFrame:
    script = f"""library(survival); d <- {SETS[name]}; d$site <- d$id %% 4
    times <- c({", ".join(map(str, times))}); {before}
    write.csv({table}, row.names = FALSE, na = "")"""
    printed = subprocess.check_output(["Rscript", "-"], input=script.encode())
    return pl.read_csv(io.BytesIO(printed), infer_schema_length=None)


def fit(rows: pl.DataFrame, **model: Any) -> tuple[Method, Fit, list[Any]]:
    features = {"x": "number", "g": [0, 1], "s": [0, 1]}
    model = {"time": "time", "event": "event"} | model
    analysis = AnalysisSettings.model_validate({"features": features, "model": model})
    rows = rows.cast(pl.Float64).cast({"g": pl.Int32, "s": pl.Int32}).with_row_index(ROW)
    sites = rows.with_columns(pl.col("id").alias(UNIT)).sort("site").partition_by("site")
    method = method_for(analysis, Agreement(len(sites), len(sites)))
    return method, *fit_here(method, [Rows(str(i), s, s.clear()) for i, s in enumerate(sites)])


def gap(ours: Any, theirs: Any, unit: Any = 1.0) -> float:
    return float(np.nanmax(np.abs((np.array(ours, float) - np.array(theirs, float)) / unit)))


def cox_gaps(name: str, rows: pl.DataFrame) -> dict[str, float]:
    model = {"kind": "cox", "strata": ["s"]} | ({"entry": "entry"} if "entry" in rows else {})
    competing = {"competing": [2]} if 2 in rows["event"] else {}
    outcome, r = fit(rows, **model, **competing)[1].outcome, in_r(name, COX, FIT)
    ours, errors = pl.DataFrame(outcome.tables["coefficients"]), r["std_error"].to_numpy()[:2]
    chi2 = pl.DataFrame(outcome.tables["ph_test"])["chi2"]
    first = rows.with_columns(event=pl.col("event") == 1)
    _, result, kept = fit(first, **model, risk_at=RISK_AT[name])
    risk, own = in_r(name, RISK, FIT, RISK_AT[name]), kept[0]["baseline"][:, 0]
    return {
        "Coefficients, in standard errors": gap(ours["estimate"], r["estimate"][:2], errors),
        "Standard errors, relatively": gap(ours["std_error"], errors, errors),
        "C-index": gap(outcome.metrics["train_c_index"], r["c_index"]),
        "Test of proportional hazards, relatively": gap(chi2, r["chi2"], r["chi2"].to_numpy()),
        "Its root, against R's default transform": gap(chi2.sqrt(), r["km"].sqrt()),
        "Risk at a member": gap(
            np.where(own < 0, np.nan, -np.expm1(-own.cumsum(1))).ravel(), risk["own"]
        ),
        "Risk under the common baseline": gap(
            [row["risk"] for row in result.outcome.tables["absolute_risk"]], risk["common"]
        ),
    }


def competing_gaps(name: str, rows: pl.DataFrame) -> dict[str, float]:
    times, model = RISK_AT[name], {"strata": ["s"], "competing": [2], "ties": "breslow"}
    method, result, kept = fit(rows, kind="cox", risk_at=times, **model)
    r = in_r(name, COMPETING, times=times)
    own = Model(method.analysis, result.model | nested("local", kept[0]))
    ours = predict(own, r)[f"risk_{times[-1]}"]
    return {"Risk at a member, with a competing event": gap(ours, r["risk"])}


def incidence_gaps(name: str, rows: pl.DataFrame) -> dict[str, float]:
    table = fit(rows, kind="survival", by="g", competing=[2])[1].outcome.tables
    ours = pl.DataFrame(table["cumulative_incidence"]).with_columns(
        pl.col("cause").cast(int), g=pl.col("group").str.tail(1).cast(int)
    )
    r = in_r(name, INCIDENCE, times=ours["time"].unique().sort()).cast({"time": float})
    both = ours.join(r, on=["g", "time", "cause"], suffix="_r")
    assert both.height == ours.height
    columns = ("incidence", "ci_low", "ci_high")
    return {
        "Cumulative incidence, and its band": max(gap(both[c], both[f"{c}_r"]) for c in columns)
    }


def main() -> None:
    found = {}
    for name in SETS:
        rows = in_r(name, "d")
        found[name] = cox_gaps(name, rows)
        if 2 in rows["event"]:
            found[name] |= competing_gaps(name, rows) | incidence_gaps(name, rows)
    print("| Largest gap | " + " | ".join(found) + " |\n|---" + "|--:" * len(found) + "|")
    for what in found["mgus2"]:
        cells = (f"{gaps[what]:.1g}" if what in gaps else "" for gaps in found.values())
        print(f"| {what} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
