"""`knots = 4` places a spline's knots at Harrell's quantiles, and at no patient's own value."""

import numpy as np
import polars as pl
import pytest
from consortium import Archives, study_of
from sites import patients, study_text

from cosilo.core.errors import CosiloError
from cosilo.learning.model import Model
from cosilo.learning.plan import Plan, agreement_for
from cosilo.learning.predict import predict

FRAMES = {f"h{i}": patients(i, 150) for i in range(3)}
POOLED = pl.concat(FRAMES.values())


def spline(knots, column="age", more=""):
    text = study_text("s", features=f"[features]\n{column} = {{ knots = {knots} }}\n", more=more)
    return text.partition('table = "patients"')[2]


def test_the_model_is_that_of_those_knots_and_keeps_them(tmp_path):
    fit = (silos := Archives(tmp_path, FRAMES)).run(spline(4))
    model = Model(silos.plan.methods["s"].analysis, silos.plan.methods["s"].model(fit.model))
    model, knots = Model.from_bytes(model.to_bytes()), fit.model["knots.age"]
    ranks = [(POOLED["age"] <= knot).sum() for knot in knots]
    assert ranks == pytest.approx(450 * np.array([0.05, 0.35, 0.65, 0.95]) + 2, abs=3)
    assert f"The knots of age are at {knots[0]:g}, " in " ".join(fit.outcome.notes)
    listed = silos.run(spline(knots.tolist()))
    assert listed.outcome.tables["coefficients"] == fit.outcome.tables["coefficients"]
    same = Model(silos.plan.methods["s"].analysis, listed.model)
    assert predict(model, POOLED).equals(predict(same, POOLED))


def test_one_patients_many_rows_do_not_make_a_knot_their_value(tmp_path):
    frames = {
        name: frame.with_columns(
            id=pl.int_range(150), x=pl.col("age") + pl.col("noise") / 7
        ).select(pl.all().repeat_by(6).explode())
        for name, frame in FRAMES.items()
    }
    knots = Archives(tmp_path, frames, 'unit = "id"').run(spline(3, "x")).model["knots.x"]
    values = np.unique(pl.concat(frames.values())["x"])
    for knot in knots.tolist():  # its last digit split an interval of at least five patients
        scale = 10.0 ** (len(str(knot).removesuffix("0").partition(".")[2]) - 1)
        assert (np.ceil(values * scale) == np.ceil(knot * scale)).sum() >= 5


def test_beside_other_analyses_and_with_early_stopping(tmp_path):
    text = """[features]\nage = { knots = 3 }\n[analyses.table]\nmodel = { kind = "describe" }
    [analyses.net]\nmodel = { kind = "mlp", target = "died" }\ntraining.patience = 1
    training.rounds = 2"""
    knots = Archives(tmp_path, FRAMES).run(text)["net"].model["knots.age"]
    assert knots == pytest.approx(np.quantile(POOLED["age"], [0.1, 0.5, 0.9]), abs=1)


def test_what_cannot_be_placed_is_refused(tmp_path):
    frames = {name: f.with_columns(x=pl.col("dose").clip(2)) for name, f in FRAMES.items()}
    with pytest.raises(CosiloError, match="'x' has too few different values for 4 knots"):
        Archives(tmp_path, frames).run(spline(4, "x"))
    with pytest.raises(ValueError, match="from 3 to 7"):
        study_of(spline(2))
    noise = "[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds = { age = [0, 99] }"
    with pytest.raises(CosiloError, match="List them"):
        Plan(study := study_of(spline(4, more=noise)), agreement_for(study, 3, 3, 5))
