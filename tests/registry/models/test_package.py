import os
import sys
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

import httpx
import mlflow.pyfunc
import numpy as np
import pandas as pd
import polars as pl
import pytest
from federation import fit
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cosilo.learning.method.study import AnalysisSettings
from cosilo.learning.model import Model
from cosilo.learning.predict import predict
from cosilo.registry.models import package

SCRIPT = "<script>alert(1)</script>"
ROWS = {
    "extra": ["p", "q", "r", "s"],
    "age": [30, 70, 50, 41],
    "=1+1": [0.5, -1.0, None, 2.0],
    SCRIPT: ["a", "=cmd", "a", "$x_{$"],
    "grade": [1, 3, 2, None],
}


@pytest.fixture(scope="module")
def folder(trial, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaged") / "model"
    package.save(trial.model, folder)
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    return mlflow.pyfunc.load_model(str(folder))


@pytest.fixture(scope="module")
def expected(trial):
    """By hand, from the coefficients."""
    b = {term: c["estimate"] for term, c in trial.outcome.coefficients.items()}
    first = b["Intercept"] + 30 * b["age"] + 0.5 * b["=1+1"]
    second = b["Intercept"] + 70 * b["age"] - b["=1+1"] + b[f"{SCRIPT}==cmd"] + b["grade=3"]
    return 1 / (1 + np.exp(-np.array([first, second, np.nan, np.nan])))


@pytest.mark.parametrize(
    "given",
    [
        pd.DataFrame(ROWS, index=[9, 9, 4, 1]),
        pd.DataFrame(ROWS).convert_dtypes(),
        pd.DataFrame(ROWS, dtype=object),
        pd.DataFrame(ROWS).astype({SCRIPT: "category", "grade": "category"}),
        pd.DataFrame(ROWS | {"age": ["30", 70.0, 50, "41"], "grade": ["1", "3", "2", ""]}),
        ROWS,
    ],
    ids=["numpy", "nullable", "objects", "categories", "text", "dict"],
)
def test_raw_columns_pass_mlflows_schema(loaded, expected, given):
    answer = loaded.predict(given)["prediction"]
    np.testing.assert_allclose(answer.to_numpy(float, na_value=np.nan), expected)


def test_a_missing_column_is_named(loaded):
    with pytest.raises(mlflow.MlflowException, match=r"missing inputs \['age'\]"):
        loaded.predict(pd.DataFrame(ROWS).drop(columns="age"))


def test_the_example_comes_from_the_study_and_can_be_scored(loaded):
    assert loaded.input_example.to_dict("records") == [
        {"age": 1, "=1+1": 1, SCRIPT: "a", "grade": "1"}
    ]
    assert 0 < loaded.predict(loaded.input_example)["prediction"][0] < 1


def test_each_model_runs_its_own_copy_of_the_code(folder, loaded):
    again = mlflow.pyfunc.load_model(str(folder), suppress_warnings=True)
    first, second = (model.unwrap_python_model().apply.__module__ for model in (loaded, again))
    assert first != second
    assert Path(sys.modules[first].__file__).is_relative_to(folder)


def test_it_holds_pinned_requirements_and_no_pickle_or_project_file(folder):
    kinds = {file.suffix for file in folder.rglob("*.*") if "__pycache__" not in file.parts}
    assert kinds == {".py", ".yaml", ".txt", ".json", ".safetensors", ".zip"}
    with ZipFile(folder / "source" / "cosilo.zip") as source:
        assert {Path(name).suffix for name in source.namelist()} == {".py"}
    requirements = (folder / "requirements.txt").read_text().split()
    assert f"polars=={pl.__version__}" in requirements
    assert all("==" in line and "cosilo" not in line for line in requirements)


def not_installed_by(requirements):
    """The modules here that pip would leave out of a new environment."""
    wanted, brought = [*map(Requirement, requirements)], set()
    for each in wanted:
        if (key := (canonicalize_name(each.name), *sorted(each.extras))) not in brought:
            brought.add(key)
            for need in map(Requirement, metadata.requires(each.name) or ()):
                extras = ({"extra": extra} for extra in ("", *each.extras))
                wanted += [need] * (not need.marker or any(map(need.marker.evaluate, extras)))
    names = {name for name, *_ in brought}
    homes = metadata.packages_distributions().items()
    return {module for module, of in homes if names.isdisjoint(map(canonicalize_name, of))}


def test_the_served_champion_answers_as_cosilo_does(
    store, finished, trial, folder, serving, tmp_path
):
    """With only what its requirements install. The code of every other kind must load there too."""
    absent = {"cosilo", *not_installed_by((folder / "requirements.txt").read_text().split())}
    assert {"cronsim", "numba", "prefect"} < absent
    server = (  # what `mlflow models serve` starts
        f"import sys; sys.modules.update(dict.fromkeys({absent} - sys.modules.keys()))\n"
        "import mlflow, uvicorn; from mlflow.pyfunc import scoring_server\n"
        "app = scoring_server.init(mlflow.pyfunc.load_model('models:/admissions@champion'))\n"
        "(kinds,) = (m for name, m in sys.modules.items() if name.endswith('method.kinds'))\n"
        "[kinds.method_class(kind, private) for kind in kinds.KINDS for private in (0, 1)]\n"
        "uvicorn.run(app, host='127.0.0.1', port=int(sys.argv[1]), log_level='warning')"
    )
    settings = {"env": os.environ | {"MLFLOW_TRACKING_URI": store.uri}, "cwd": tmp_path}
    raw = pl.DataFrame(ROWS)
    bodies = [
        {"dataframe_records": raw.to_dicts()},
        {"dataframe_split": {"columns": raw.columns, "data": raw.rows()}},
        {"inputs": ROWS},
        {"instances": raw.to_dicts()},
    ]
    with serving(lambda port: ["-c", server, port], **settings) as (url, _):
        answers = [httpx.post(f"{url}/invocations", json=b, trust_env=False) for b in bodies]
    for answer in answers:
        assert answer.json() == {"predictions": predict(trial.model, raw).to_dicts()}


@pytest.mark.parametrize(
    "settings",
    [
        'kind = "cox"\ntime = "time"\nevent = "y"',
        'kind = "trees"\ntarget = "y"\ntask = "binary"\n[training]\nrounds = 2',
        'kind = "mlp"\ntarget = "c"\ntask = "multiclass"\nclasses = ["p", "q", "r"]\n'
        "[training]\nrounds = 2",
    ],
    ids=["cox", "trees", "multiclass"],
)
def test_other_kinds_answer_as_their_signature_says(settings, tmp_path):
    rng = np.random.default_rng(0)
    silos = [
        {
            "x": rng.normal(size=60),
            "y": rng.integers(0, 2, 60),
            "time": rng.exponential(size=60),
            "c": rng.choice(["p", "q", "r"], 60).tolist(),
        }
        for _ in range(3)
    ]
    method, result, _ = fit(f'[features]\nx = "number"\n[model]\n{settings}', silos)
    model = Model(method.analysis, result.model)
    package.save(model, tmp_path / "model")
    loaded = mlflow.pyfunc.load_model(str(tmp_path / "model"), suppress_warnings=True)
    rows = {"x": [-1.0, None, 2.0]}
    answer, expected = loaded.predict(pd.DataFrame(rows)), predict(model, pl.DataFrame(rows))
    assert answer.to_dict("records") == expected.to_dicts()
    outputs = loaded.metadata.get_output_schema().inputs
    assert [(spec.name, spec.type.name) for spec in outputs] == [
        (name, "string" if kind == pl.String else "double")
        for name, kind in expected.schema.items()
    ]


def test_a_custom_model_requires_its_package_from_where_it_came(tmp_path, monkeypatch):
    (tmp_path / "our_model.py").write_text(
        "from cosilo.plugin import Predictor\n"
        "from cosilo.learning.cells.columns import exactly\n"
        "class Twice(Predictor):\n"
        "    sums = run = score = metrics = list\n"
        "    def predict(self, model, frame):\n"
        "        return frame.select(prediction=2 * exactly('x'))\n"
    )
    record = tmp_path / "our_model-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: our-model\nVersion: 1.0\n")
    (record / "top_level.txt").write_text("our_model\n")
    (record / "direct_url.json").write_text('{"url": "file:///srv/ours", "dir_info": {}}')
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"kind": "custom", "package": "our_model:Twice"}
    folder = tmp_path / "model"
    package.save(Model(AnalysisSettings(features={"x": "number"}, model=settings), {}), folder)
    assert "our-model @ file:///srv/ours" in (folder / "requirements.txt").read_text().splitlines()
    loaded = mlflow.pyfunc.load_model(str(folder), suppress_warnings=True)
    assert loaded.predict(pd.DataFrame({"x": [4]}))["prediction"].tolist() == [8]
