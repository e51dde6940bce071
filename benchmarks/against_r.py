"""Every method through the command line, beside R on the pooled rows.

    python benchmarks/against_r.py DATA [SET ...]

Each set is one study, which `cosilo run --silos --json` rehearses. DATA has the folder `ist`, with
a CSV file a site. It needs Rscript, with lme4, brglm2, survey, pROC, metafor, Hmisc and numDeriv.
"""

import argparse
import csv
import json
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import polars as pl
from startup import COSILO

# R's two cohorts get the same columns, and periods of enrolment as their sites.
COLUMNS = """
[features]
x = "number"
z = "number"
arm = "number"
g = [0, 1]
"""
PLAIN = 'features = ["x", "z", "arm", "g"]'
CURVES = 'kind = "survival", time = "time", event = "event"'
WEIGHED = 'kind = "linear", target = "y", treatment = "arm", propensity.features = ["x", "z", "g"]'
MODELS = {
    "treatment": 'kind = "logistic", target = "b", treatment = "arm", subgroups = ["g"]',
    "fixed_sites": 'kind = "linear", target = "y", treatment = "arm", site = "fixed"',
    "random_linear": 'kind = "linear", target = "y", site = "random"',
    "random_logistic": 'kind = "logistic", target = "b", site = "random"',
    "random_poisson": 'kind = "poisson", target = "n", site = "random", robust = false',
    "negative_binomial": 'kind = "negative_binomial", target = "n"',
    "ordinal": 'kind = "ordinal", target = "o", classes = [1, 2, 3]',
    "firth": 'kind = "logistic", target = "b", firth = true',
    "offset": 'kind = "logistic", target = "b", offset = "w"',
    "weights": 'kind = "logistic", target = "b", weights = "w"',
    "weighted_cox": 'kind = "cox", time = "time", event = "event", competing = [2], weights = "w"',
    **{e: f'{WEIGHED}, propensity.estimand = "{e}"' for e in ("ate", "att", "overlap")},
}
EVERY_METHOD = (
    COLUMNS
    + 's = { knots = [55, 65, 80] }\n[derive]\ns = "x"\n'
    + "".join(f"[analyses.{name}]\n{PLAIN}\nmodel = {{ {m} }}\n" for name, m in MODELS.items())
    + f"""
[analyses.spline]
features = ["s", "z", "arm", "g"]
model = {{ kind = "logistic", target = "b", interactions = ["z:arm"] }}
[analyses.cox]
features = ["z", "arm", "g"]
[analyses.cox.model]
kind = "cox"
entry = "entry"
time = "exit"
event = "event"
competing = [2]
strata = ["g"]
[analyses.incidence]
features = ["g"]
model = {{ {CURVES}, competing = [2], by = "g", grid = [1000, 2000] }}
[analyses.weighted_curves]
features = ["g"]
[analyses.weighted_curves.model]
kind = "survival"
time = "time"
event = "first"
by = "g"
weights = "w"
grid = [1000, 2000]
[analyses.validate]
features = ["x", "z"]
[analyses.validate.model]
kind = "validate"
family = "logistic"
target = "b"
coefficients = {{ Intercept = -2, x = 0.02, z = 0.5 }}
[analyses.without_each_silo]
{PLAIN}
model = {{ kind = "logistic", target = "b" }}
validation = {{ folds = "silo" }}
"""
)
MORE = """; d <- transform(d, entry = x, exit = x + time / 365.25, first = +(event == 1),
  w = 0.5 + x / 50)"""
ALL_ROWS = "min_cell = 1"  # so that the leverage test leaves nobody out of twenty analyses
# By set: R's rows, the study, R's answers, and the silos' policy.
SETS = {
    "rotterdam": (
        """d <- with(rotterdam, data.frame(site = pmin(pmax(year %/% 2, 992), 996), x = age,
        z = log1p(er), arm = hormon, g = meno, y = log1p(pgr), b = recur, n = nodes,
        o = as.integer(size), time = ifelse(recur, rtime, dtime),
        event = ifelse(recur, 1, 2 * death)))"""
        + MORE,
        EVERY_METHOD,
        "every_method(d)",
        ALL_ROWS,
    ),
    "flchain": (
        """d <- with(subset(flchain, futime > 0), data.frame(site = pmin(sample.yr, 1999), x = age,
        z = log1p(kappa), arm = +(lambda > 2), g = +(sex == "M"), y = log(lambda), b = death,
        n = floor(lambda^2), o = (flc.grp + 3) %/% 4, time = futime,
        event = ifelse(chapter %in% "Circulatory", 1, 2 * death)))"""
        + MORE,
        EVERY_METHOD,
        "every_method(d)",
        ALL_ROWS,
    ),
    "ist": (
        """d <- do.call(rbind, lapply(Sys.glob(file.path(data, "ist", "*.csv")), function(file)
        with(read.csv(file, colClasses = c(SEX = "character")), data.frame(b = dead_or_dependent,
        site = sub("[.].*", "", basename(file)), x = AGE / 10, z = RSBP / 100,
        arm = +(RXASP == "Y"), g = +(SEX == "M")))))""",
        f"{COLUMNS}[analyses.random_logistic]\nmodel = {{ {MODELS['random_logistic']} }}",
        'mixed("random_logistic", b ~ x + z + arm + g + (1 | site), d, binomial)',
        "min_rows = 1",
    ),
    "mgus2": (
        """d <- with(mgus2, data.frame(site = id %% 4, time = ifelse(pstat, ptime, futime),
        event = ifelse(pstat, 1, 2 * death)))""",
        f"[analyses.incidence]\nmodel = {{ {CURVES}, competing = [2], grid = [120, 240] }}",
        'curves("incidence", d, c(120, 240), "1")',
        "",
    ),
}


def in_r(rows, answers, data, pooled):
    script = f"""source("{Path(__file__).with_suffix(".R")}"); data <- commandArgs(TRUE)[1]
    {rows}; write.csv(d, commandArgs(TRUE)[2], row.names = FALSE, na = ""); {answers}"""
    printed = subprocess.check_output(["Rscript", "-", data, pooled], input=script, text=True)
    return [(a, name, float(v), float(u)) for a, name, v, u in csv.reader(printed.splitlines())]


def rehearsed(folder, pooled, study, policy):
    (silos := folder / "silos").mkdir()
    for (site,), rows in pl.read_csv(pooled, infer_schema=False).group_by("site"):
        rows.drop("site").write_csv(silos / f"s{site}.csv")
        text = f'name = "s{site}"\ntables.t.path = "s{site}.csv"\n[policy]\n{policy}\n'
        (silos / f"s{site}.toml").write_text(text)
    (file := folder / "study.toml").write_text(f'name = "against-r"\ntable = "t"\n{study}')
    done = subprocess.run([COSILO, "run", file, "--silos", silos, "--json"], capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode()[-2000:])
    return json.loads(done.stdout)["analyses"]


def figures(result):
    """Each number of an analysis, under its table, the labels of its row, and its column."""
    found = dict(result["metrics"])
    for table, rows in result["tables"].items():
        for row in rows:
            labels = [cell for cell in row.values() if isinstance(cell, str)]
            labels += [f"{row['time']:g}"] if "time" in row else []
            found |= {" ".join([table, *labels, column]): cell for column, cell in row.items()}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sets", nargs="*", default=SETS)
    args = parser.parse_args()
    print("| Set | Analysis | Largest gap, in standard errors | Of a test, relatively |")
    print("|---|---|--:|--:|")
    for name in args.sets:
        rows, study, answers, policy = SETS[name]
        with tempfile.TemporaryDirectory() as folder:
            expected = in_r(rows, answers, args.data, pooled := Path(folder) / "pooled.csv")
            results = rehearsed(Path(folder), pooled, study, policy)
        gaps = defaultdict(lambda: ([], []))
        for analysis, figure, value, unit in expected:
            gap = abs(figures(results[analysis])[figure] - value) / unit
            gaps[analysis][figure.endswith("chi2")].append(gap)
        for analysis, both in gaps.items():
            cells = " | ".join(f"{max(own):.1g}" if own else "" for own in both)
            print(f"| {name} | {analysis} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
