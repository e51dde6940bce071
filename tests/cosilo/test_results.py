"""What a result says of its data, and what becomes of a run when its data are not as expected."""

import json

import polars as pl
import pytest
import statsmodels.formula.api as smf
from sites import FEATURES, patients, study_text, write_silo

from cosilo.core.errors import DataError
from cosilo.learning.method.agreement import ALONE
from cosilo.learning.plan import Plan
from cosilo.silos.config import SiloConfig
from cosilo.silos.run.reading import read_rows
from cosilo.studies import load_study

SEVERAL = f"""
name = "several"
table = "patients"
{FEATURES}noise = "number"
ward = ["a", "b"]
[analyses.twins]
model = {{ kind = "logistic", target = "died" }}
features = ["dose", "noise"]
[analyses.old]
model = {{ kind = "logistic", target = "died" }}
features = ["age", "health"]
where = {{ age = {{ min = 55 }}, dose = {{ below = 4 }} }}
[analyses.wards]
model = {{ kind = "logistic", target = "died" }}
features = ["ward"]
"""


def run(federation, study, silos, fails=False):
    process = federation.start("run", study, "--silos", silos, "--json")
    out, err = process.communicate(timeout=600)
    assert (process.returncode != 0) == fails and "Traceback" not in err, err
    return json.loads(out or "null"), err


def test_several_analyses_are_counted_first_and_fail_apart(federation):
    frames = [patients(seed).with_columns(noise="dose", ward=pl.lit("a")) for seed in range(4)]
    frames[0] = frames[0].with_columns(pl.when(pl.int_range(200) > 12).then("health"))
    frames[2] = frames[2].with_columns(age=pl.when(pl.int_range(200) < 3).then(70).otherwise(40))
    frames[2][0, "dose"] = frames[2][0, "noise"] = 5.0  # which leaves this silo two patients
    frames[3] = frames[3].with_columns(age=40)

    def write(wards):
        for i, frame in enumerate(frames):
            ward = pl.when(pl.int_range(200) < wards).then(pl.lit("b")).otherwise("ward")
            write_silo(federation.folder / "several", f"s{i}", frame.with_columns(ward=ward))

    write(1)
    study = federation.write("several.toml", SEVERAL)
    _, error = run(federation, study, "several", fails=True)
    assert "Analysis wards: Level 'b' of 'ward'" in error and "round 1" not in error

    write(30)
    result, error = run(federation, study, "several", fails=True)
    twins, old, wards = result["analyses"].values()
    assert twins["failure"] and f"Analysis twins failed: {twins['failure']}" in error
    assert wards["model_uri"] == "models:/several.wards/1"
    pooled = pl.concat(frames, how="vertical_relaxed").to_pandas()
    aged = pooled[pooled.age >= 55]
    used = aged[aged.dose < 4].dropna()
    expected = smf.logit("died ~ age + health", used).fit(disp=False).params["age"]
    assert old["coefficients"]["age"]["estimate"] == pytest.approx(expected)
    assert [line["rows"] for line in old["tables"]["flow"]] == [
        800,
        800 - len(aged),
        (aged.dose >= 4).sum(),
        (aged.dose < 4).sum() - len(used),
        len(used),
        used.died.sum(),
    ]


def test_a_shrunken_table_holds_back_until_its_operator_confirms(federation):
    folder = federation.folder / "shrunk"
    file, *_ = (write_silo(folder, f"s{seed}", patients(seed, 400)) for seed in range(3))
    study = federation.write("shrunk.toml", study_text("shrunk"))
    run(federation, study, folder)

    config, plan = SiloConfig.load(file), Plan(load_study(federation.folder / study), ALONE)
    write_silo(folder, "s0", patients(0, 400).head(100))
    with pytest.raises(DataError, match="shrunk sharply") as fault:
        read_rows(config, plan)
    assert "400" not in str(fault.value) and "400 rows, and now has 100" in fault.value.detail
    assert "down from 400" in federation("silo", "confirm", file, "shrunk")
    assert read_rows(config, plan)["shrunk"].train.height == 100
    assert "nothing to confirm" in federation("silo", "confirm", file, "shrunk", fails=True)
