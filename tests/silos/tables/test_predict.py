import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from federation import fit
from table_sites import LOGISTIC, linear

from cosilo.core.errors import DataError
from cosilo.learning.model import Model
from cosilo.learning.predict import predict
from cosilo.silos.source import Source
from cosilo.silos.tables.prediction import predict_file


def model_of(study, frame):
    method, result, _ = fit(study, list(frame.iter_slices(100)))
    return Model(method.analysis, result.model)


@pytest.fixture(scope="module")
def fitted():
    """The model, and what statsmodels predicts for a woman of 50.5 and a man of 30."""
    rng = np.random.default_rng(0)
    age, sex, y = rng.normal(50, 9, 300), rng.integers(0, 2, 300), rng.integers(0, 2, 300)
    frame = pl.DataFrame({"age": age, "sex": np.array(["m", "f"])[sex], "y": y})
    pooled = sm.Logit(y, np.column_stack([np.ones(300), age, sex])).fit(disp=0)
    woman, man = pooled.predict([[1, 50.5, 1], [1, 30, 0]])
    return model_of(LOGISTIC + "[where]\nage = { min = 40 }", frame), woman, man


def test_one_row_out_for_each_row_in(fitted):
    model, woman, man = fitted
    raw = pl.DataFrame({"other": [[1]] * 3, "SEX ": ["F", "m", "m"], "age": ["50.5", None, "30"]})
    assert predict(model, raw)["prediction"].to_list() == pytest.approx([woman, None, man])
    assert predict(model, raw[1])["prediction"].to_list() == [None]
    assert predict(model, raw.clear())["prediction"].to_list() == []


def test_input_that_cannot_be_scored_is_an_error(fitted):
    with pytest.raises(DataError, match="no column 'sex'"):
        predict(fitted[0], pl.DataFrame({"age": [1]}))
    with pytest.raises(DataError, match="'sex' has a level"):
        predict(fitted[0], pl.DataFrame({"age": [1], "sex": ["x"]}))


def test_a_file_in_the_sites_own_terms(fitted, tmp_path):
    model, woman, man = fitted
    (tmp_path / "new.csv").write_text("Neu\nAlter;sex\n50,5;2\n;\n30;1\n")
    source = Source(
        path="t.csv",
        rename={"Alter": "age", "Tod": "y"},
        recode={"sex": {"1": "m", "2": "f"}},
        unit="id",
        footer_rows=1,
    )
    found = predict_file(model, tmp_path / "new.csv", source)["prediction"]
    assert found.to_list() == pytest.approx([woman, None, man])


@pytest.mark.parametrize("name", ["new.csv", "new.xlsx"])
def test_an_empty_line_in_a_file_of_one_column_is_a_row(site, name):
    x = np.arange(300.0)
    model = model_of(linear(), pl.DataFrame({"x": x, "y": 2 * x + np.tile([1, -1, -1, 1], 75)}))
    site.config(pl.DataFrame({"x": [1.0, None, 3.0]}), name=name)
    found = predict_file(model, site.folder / name)["prediction"]
    assert found.to_list() == pytest.approx([2, None, 6])
