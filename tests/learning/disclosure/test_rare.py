import numpy as np
import polars as pl
import pytest
from federation import fit, typed

from cosilo.learning.model import Model

FEATURES = """
[features]
x = "number"
flag = "number"
kind = { levels = ["rare", "small", "common"], missing = "level" }
"""


def silo(seed, rare):
    rng = np.random.default_rng(seed)
    x, kind = rng.normal(size=200), rng.choice(["small", "common", "common"], 200).astype(object)
    frame = {"x": x, "flag": np.zeros(200), "y": (x + (kind == "small") > 0.3).astype(float)}
    if rare:
        frame["flag"][0], kind[1], kind[2] = 1, "rare", None
    else:
        kind[1:3] = "common"
    return pl.DataFrame(frame | {"kind": kind.tolist()})


@pytest.mark.parametrize("kind", ["trees", "mlp"])
def test_the_model_is_that_of_rows_without_the_rare_values(kind):
    toml = f'{FEATURES}[model]\nkind = "{kind}"\ntarget = "y"\n[training]\nrounds = 5'
    frames, plain = ([silo(seed, rare) for seed in range(3)] for rare in (True, False))
    method, result, outcome = fit(toml, frames)
    notes = " ".join(outcome.notes)
    assert "Level 'rare' of 'kind'" in notes and "merged with 'common'" in notes
    assert "Level '(missing)' of 'kind'" in notes and "left out: 'flag'" in notes

    stored = Model.from_bytes(Model(method.analysis, result.model).to_bytes())
    found = stored.method.predict(stored.arrays, typed(method, frames[0]))
    expected = method.predict(fit(toml, plain)[1].model, typed(method, plain[0]))
    assert found["prediction"].to_numpy() == pytest.approx(expected["prediction"].to_numpy())
