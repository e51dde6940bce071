import pytest
from sites import study_text

from cosilo.core.errors import CosiloError
from cosilo.studies import load_study

TOP = 'name = "s"\ntable = "t"\n'
CURVE = '{ kind = "survival", time = "t", event = "e" }'
FIT = '{ kind = "linear", target = "y" }'
SURVIVAL, LINEAR = f"{TOP}model = {CURVE}\n", f'{TOP}model = {FIT}\nfeatures.x = "number"\n'
DESCRIBE = f'{TOP}model.kind = "describe"\n'
BOTH = f'{TOP}features.x = "number"\nanalyses.a.model = {CURVE}\nanalyses.b.model = {FIT}\n'
FEDAVG = 'training.strategy = "fedavg"\n'
PRIVATE = "[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds.x = [0, 1]\nbounds.y = [0, 1]\n"


def loaded(tmp_path, text):
    (file := tmp_path / "study.toml").write_text(text)
    return load_study(file)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (study_text("s", features="features.age = { grid = [1, 2] }\n"), "grid has no effect"),
        (study_text("s", "all_rows = true", top="holdout = 0.2"), "holdout has no effect"),
        (study_text("s", more='[schedule]\ninterval = 60\ntimezone = "Asia/Tokyo"'), "timezone"),
        (study_text("s", model='kind = "logistic"\ninitial.age = 1'), "initial has no effect"),
        (BOTH + "analyses.b.features = []", "features.x: no analysis"),
        (DESCRIBE + "features.x.knots = [1, 2, 3]", "knots has no effect"),
        (DESCRIBE + 'features.x.missing = "impute"', "missing has no effect"),
        (DESCRIBE + 'features.x = "number"\ntraining.all_rows = true', "all_rows has no effect"),
        (SURVIVAL + "training.all_rows = true", "all_rows has no effect"),
        (SURVIVAL + "features.arm = [0, 1]", "features.arm: no analysis uses it.*as by"),
        (SURVIVAL + "features.t.knots = [1, 2, 3]", "knots has no effect"),
        (SURVIVAL + "features.e.grid = [1, 2]", "grid has no effect"),
        (SURVIVAL.replace(" }", ", grid = [3] }") + "features.t.grid = [1, 2]", "grid has no"),
        (BOTH.replace('"number"', "{ grid = [1, 2] }"), "grid has no effect"),
        (LINEAR + "features.y.knots = [1, 2, 3]", "knots has no effect on an outcome"),
        (LINEAR.replace(" }", ", imputations = 50 }"), "imputations has no effect"),
        (LINEAR + 'features.y.missing = "impute"', "missing has no effect on an outcome"),
        (LINEAR + PRIVATE + "bounds.z = [0, 1]", "bounds of 'z' have no effect"),
        (LINEAR + "training.quorum = 3", "quorum has no effect"),
        (BOTH + "training.quorum = 3", "quorum has no effect"),
        (BOTH + "training.rounds = 3\nanalyses.b.training.rounds = 9", "rounds has no effect"),
        (BOTH + "analyses.a.training.all_rows = true", "analyses.a.training: all_rows"),
    ],
)
def test_a_setting_without_effect_is_refused(tmp_path, text, fault):
    with pytest.raises(CosiloError, match=fault):
        loaded(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        SURVIVAL + "features.t.grid = [1, 2]",
        BOTH.replace('"number"', '{ knots = [1, 2, 3], missing = "impute" }'),
        BOTH + FEDAVG + "training.quorum = 3\ntraining.all_rows = true",
        BOTH + "training.deadline = 5\nanalyses.b.training.rounds = 9",
        LINEAR.replace(" }", ", initial.x = 1 }") + PRIVATE,
    ],
)
def test_a_setting_that_one_analysis_reads_is_kept(tmp_path, text):
    assert loaded(tmp_path, text).name == "s"
