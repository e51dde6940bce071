from importlib.resources import files

import polars as pl
import pytest
from federation import rows_of

from cosilo.core.toml import load_toml
from cosilo.learning.driver import fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.study import Study


def outcomes(example):
    folder = files("cosilo") / "examples" / example
    frames = [pl.read_csv(path) for path in sorted(folder.glob("silos/*.csv"))]
    for analysis in load_toml(Study, folder / "study.toml").parts().values():
        method = method_for(analysis, Agreement(len(frames), len(frames)))
        yield fit_here(method, rows_of(method, frames))[0].outcome


def test_textbook():
    (outcome,) = outcomes("textbook")
    assert outcome.coefficients["x"]["estimate"] == pytest.approx(103.944234, abs=1e-6)


def test_survival_finds_the_effect_that_generated_it():
    table, curves, cox = outcomes("survival")
    assert table.rows == curves.rows == cox.rows == 780
    assert curves.tables["log_rank"][0]["p_value"] < 0.05
    arm = cox.coefficients["arm=new"]
    assert arm["hazard_ratio_low"] < 0.7 < arm["hazard_ratio_high"] < 1
