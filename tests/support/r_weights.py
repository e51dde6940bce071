"""R's weighted analyses. Running this file makes r_weights.json again, and needs R."""

import json
import subprocess
from pathlib import Path

import numpy as np
from pooled import column, patients

FILE = Path(__file__).with_suffix(".json")
LEVELS = 'features = { treated = [0, 1], arm = ["a", "b", "c"] }\n'
TERMS = 'features = { treated = [0, 1], age = "number" }\n'
COLUMN = 'weights = "w"'


def propensity(estimand="ate", more=""):
    confounders = f'features = ["age", "dose", "arm"], estimand = "{estimand}"'
    return f'treatment = "treated", propensity = {{ {confounders}{more} }}'


def study(kind, weights, more="", features=None):
    target = {"negative_binomial": "poisson", "ordinal": "grade"}.get(kind, kind)
    outcome = 'time = "time", event = "event"' if kind == "cox" else f'target = "{target}"'
    outcome += ", classes = [0, 1, 2]" * (kind == "ordinal")
    features = features or (TERMS if weights == COLUMN else LEVELS)
    return f'{features}model = {{ kind = "{kind}", {outcome}, {weights}{more} }}'


def coefficients(outcome):
    return [column(outcome), column(outcome, "std_error")]


def risks(outcome):
    """The log risk ratio and the risk difference, and their errors."""
    rows, first = outcome.tables["effects"], next(iter(outcome.coefficients.values()))
    quantile = (first["ci_high"] - first["estimate"]) / first["std_error"]
    estimates, highs = ([np.log(rows[0][key]), rows[1][key]] for key in ("estimate", "ci_high"))
    return [np.array(estimates), np.subtract(highs, estimates) / quantile]


def proportional(outcome):
    return [np.array([outcome.tables["ph_test"][0]["chi2"]])]


def on_curves(outcome):
    """Log survival or else the first cause's incidence, with errors from the log-log bands."""
    rows = outcome.tables.get("cumulative_incidence", outcome.tables["kaplan_meier"])
    rows = [[*row.values()][-3:-1] for row in rows if row.get("cause", "1") == "1"]
    values, lows = np.transpose(rows)
    errors = np.log(np.log(lows) / np.log(values)) * -np.log(values) / 1.959963984540054
    competing = "cumulative_incidence" in outcome.tables
    return [values, errors * values] if competing else [np.log(values), errors]


def log_rank(outcome):
    return [np.array([outcome.metrics["train_log_rank_chi2"]])]


def curve_cases(times):
    """Like `CASES`."""

    def survival(*keys, event='"event"'):
        features = LEVELS if "propensity" in "".join(keys) else "features.treated = [0, 1]\n"
        keys = f'time = "time", event = {event}, by = "treated", grid = {times}', *keys
        return f'{features}model = {{ kind = "survival", {", ".join(keys)} }}'

    def errors(outcome, weights):
        at = ", ".join(map(str, times))
        return f"errors(curves(Surv({outcome}) ~ 1, c({at})), {weights}, corrected = FALSE)"

    late, causes = 'entry = "entry"', '"cause", competing = [2]'
    trimmed = propensity("att", ", trim = 0.05"), '"att", 0.05, d$patient'
    return {
        "survival, column": (survival(COLUMN), on_curves, errors("time, event", '"column"')),
        "survival": (survival(propensity()), on_curves, errors("time, event", '"ate"')),
        "survival, entry, trimmed, clustered": (
            survival(trimmed[0], late),
            on_curves,
            errors("entry, time, event", trimmed[1]),
        ),
        "incidence": (
            survival(propensity(), event=causes),
            on_curves,
            errors("time, factor(cause)", '"ate"'),
        ),
        "log-rank": (
            survival(propensity()),
            log_rank,
            'chi2(log_rank(Surv(time, event) ~ treated), "ate")',
        ),
        "log-rank, cause, column, entry": (
            survival(COLUMN, late, event=causes),
            log_rank,
            'chi2(log_rank(Surv(entry, time, cause == 1) ~ treated), "column")',
        ),
        "survival, entry, no weights": (
            survival(late),
            on_curves,
            f"greenwood(c({', '.join(map(str, times))}))",
        ),
        "incidence, entry, no weights": (
            survival(late, event=causes),
            on_curves,
            errors("entry, time, factor(cause)", '"none"'),
        ),
    }


ADJUSTED = ', adjust = ["age"]'
LATE = "Surv(entry, time, event) ~ treated + age + strata(site)"
# By name: the study, what is read from its outcome, and the same in R. Those that are "clustered"
# have `patient` as their unit.
CASES = {
    "linear, column": (
        study("linear", COLUMN),
        coefficients,
        'errors(svy(linear ~ treated + age, gaussian), "column")',
    ),
    **{
        f"linear, {estimand}": (
            study("linear", propensity(estimand)),
            coefficients,
            f'errors(svy(linear ~ treated, gaussian), "{estimand}")',
        )
        for estimand in ("ate", "att", "overlap")
    },
    "linear, trimmed, clustered": (
        study("linear", propensity(more=", trim = 0.15")),
        coefficients,
        'errors(svy(linear ~ treated, gaussian), "ate", 0.15, d$patient)',
    ),
    "logistic, fixed sites": (
        study("logistic", propensity(), ', site = "fixed"'),
        coefficients,
        'errors(without(svy(logistic ~ factor(site) + treated, quasibinomial), "[(]"), "ate")',
    ),
    "risks": (
        study("logistic", propensity()),
        risks,
        'errors(standardised(logistic ~ treated), "ate")',
    ),
    "risks, adjusted": (
        study("logistic", propensity("att", ADJUSTED)),
        risks,
        'errors(standardised(logistic ~ treated + age), "att")',
    ),
    "poisson, column": (
        study("poisson", COLUMN),
        coefficients,
        'errors(svy(poisson ~ treated + age, quasipoisson), "column")',
    ),
    "negative binomial, column": (
        study("negative_binomial", COLUMN),
        coefficients,
        'errors(overdispersed, "column")',
    ),
    "ordinal": (study("ordinal", propensity()), coefficients, 'errors(ordered, "ate")'),
    "cox, column, entry": (
        study("cox", COLUMN, ', entry = "entry"'),
        coefficients,
        f'errors(cox({LATE}), "column", corrected = FALSE)',
    ),
    "cox, trimmed, clustered": (
        study("cox", propensity(more=", trim = 0.15")),
        coefficients,
        'errors(cox(Surv(time, event) ~ treated + strata(site)), "ate", 0.15, d$patient, '
        "corrected = FALSE)",
    ),
    "proportional hazards": (
        study("cox", propensity()),
        proportional,
        'chi2(proportional, "ate")',
    ),
}
CURVES = curve_cases([6, 12, 24])
OTHERS = {
    "balance": 'balance(weights_at(coef(propensity), "ate"))',
    "medians": "medians(d$w)",
}


def observed():
    """Patients whose treatment follows their age and arm. Some have a weight `w` of zero."""
    data, rng = patients(600), np.random.default_rng(2)
    treated = rng.logistic(0.07 * (data.age - 55) - 0.6 * (data.arm == "b")) > 0
    return data.assign(
        treated=treated * 1,
        w=rng.gamma(4, 25, 600) * (rng.random(600) > 0.05),
        linear=data.linear + 4e4 * treated,
        poisson=rng.poisson(data.poisson + treated) * 1.0,
        grade=np.digitize(rng.logistic(0.04 * (data.age - 55) + 0.5 * treated), [-0.5, 1]),
        time=data.month,
        entry=np.floor(data.month * rng.random(600)) * (rng.random(600) < 0.6),
        cause=(data.event * rng.choice([1, 2], 600, p=[0.6, 0.4])).astype(int),
    )


def in_r(data, calls):
    script = f'source("{FILE.with_suffix(".R")}")\n'
    script += "".join(f'say("{i}", {call})\n' for i, call in enumerate(calls.values()))
    printed = subprocess.check_output(["Rscript", "-e", script], input=data.to_csv(), text=True)
    found = {name: [] for name in calls}
    for place, *values in map(str.split, printed.splitlines()):
        found[[*calls][int(place)]].append([float(value) for value in values])
    return found


def answer(name):
    return [np.array(values) for values in json.loads(FILE.read_text())[name]]


def gap(found, expected):
    """The largest: of estimates and errors in standard errors, or of a statistic relatively."""
    return float(np.abs(np.subtract(found, expected) / expected[-1]).max())


if __name__ == "__main__":
    found = in_r(observed(), {name: case[2] for name, case in (CASES | CURVES).items()} | OTHERS)
    lines = (f" {json.dumps(name)}: {json.dumps(values)}" for name, values in found.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
