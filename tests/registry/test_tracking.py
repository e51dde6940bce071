import json
import time
from dataclasses import replace
from pathlib import Path

import pytest

from cosilo.core.errors import CosiloError
from cosilo.learning.method.outcome import Outcome
from cosilo.learning.method.study import Study
from cosilo.registry import tracking
from cosilo.registry.models.lookup import load
from cosilo.registry.summary import AnalysisSummary, RunSummary
from cosilo.registry.tracking import Tracker, close_run


def curve(store, tracker, key):
    history = store.client().get_metric_history(tracker.run_id, key)
    return sorted((metric.step, metric.value) for metric in history)


def test_a_finished_run_has_its_settings_results_and_files(store, finished, trial, tmp_path):
    tracker, summary = finished
    client = store.client()
    run = client.get_run(tracker.run_id)
    assert run.info.status == "FINISHED"
    assert client.get_experiment(tracker.experiment_id).name == "admissions"
    assert run.data.params["model.kind"] == "logistic"
    assert run.data.params["silos"] == "north, south, west"
    assert trial.outcome.metrics.items() <= run.data.metrics.items()
    assert [step for step, _ in curve(store, tracker, "train_loss")] == [1, 2, 3, 4, 5, 6]
    assert "(http://127.0.0.1:4200/runs/flow-run/flow-1)" in run.data.tags["mlflow.note.content"]
    plots = {Path(file.path).stem for file in client.list_artifacts(tracker.run_id, "plots")}
    assert {"roc", "precision_recall", "calibration", "coefficients", "rounds_loss"} <= plots
    file = client.download_artifacts(tracker.run_id, "summary.json", tmp_path)
    stored = json.loads(Path(file).read_text())
    assert stored["format"] == 1
    assert stored["analyses"]["admissions"]["model_uri"] == "models:/admissions/1"
    assert summary.analyses["admissions"].model_uri == "models:/admissions/1"


def test_a_version_records_where_it_came_from(store, trial, name):
    tracker = trial.start(store, name)
    tracker.link("flow-7", "http://127.0.0.1:4200/runs/flow-run/flow-7")
    privacy = {"privacy": {"epsilon": 1.5, "delta": 1e-6}, "guarantee": "Each patient is hidden."}
    tracker.finish(trial.summary(tracker, name, **privacy), {name: trial.model}, {})
    version = store.client().get_model_version(name, "1")
    assert version.run_id == tracker.run_id
    assert version.tags.items() >= {
        ("study", name),
        ("silos", "north, south, west"),
        ("privacy", "epsilon 1.5, delta 1e-06"),
        ("guarantee", "Each patient is hidden."),
        ("prefect_run_id", "flow-7"),
    }


def test_a_description_that_a_user_writes_during_a_run_is_kept(store, trial, name):
    tracker, client, note = trial.start(store, name), store.client(), "mlflow.note.content"
    tracker.link("flow-7", "http://127.0.0.1:4200/runs/flow-run/flow-7")
    written = "For the board:\n\n- ask *why*"
    client.set_tag(
        tracker.run_id, note, f"{client.get_run(tracker.run_id).data.tags[note]}\n{written}"
    )
    tracker.stop("Stopped.")
    Tracker.resume(store, tracker.run_id).finish(trial.summary(tracker, name, Outcome()), {}, {})
    links, _, kept = client.get_run(tracker.run_id).data.tags[note].split("\n\n", 2)
    assert links.startswith("[Report]") and "This run in Prefect" in links and kept == written


def test_runs_that_differ_in_any_setting_differ_in_their_parameters(store, trial, name):
    def params(feature):
        given = trial.study(name).stated() | {"purpose": "R&D: p < 0.05, by age_group [sic]"}
        given["features"]["age"] = feature
        (tracker := Tracker.start(store, Study.model_validate(given), [])).stop("")
        found = store.client().get_run(tracker.run_id).data
        assert found.tags["mlflow.note.content"] == given["purpose"]
        return found.params

    assert params({"knots": 3}).items() - params({"knots": 4}).items() == {
        ("features.age.knots", "3")
    }
    many = [f"level {i:0100}" for i in range(99)]
    assert params([*many, "a"]) != params([*many, "b"])


def test_rounds_show_while_the_run_goes_on(store, trial, name):
    tracker = trial.start(store, name)
    tracker.log(1, {"loss": 0.5})
    deadline = time.monotonic() + 60
    while not curve(store, tracker, "loss") and time.monotonic() < deadline:
        time.sleep(0.1)
    assert curve(store, tracker, "loss") == [(1, 0.5)]
    tracker.stop("enough")


def test_a_round_repeated_after_a_resume_shows_once(store, trial, name):
    first = trial.start(store, name)
    for step in range(1, 1201):
        first.log(step, {"loss": 1 / step})
    first.stop("Stopped.", "KILLED")
    assert store.client().get_run(first.run_id).info.status == "KILLED"
    second = Tracker.resume(store, first.run_id)
    run = store.client().get_run(first.run_id)
    assert run.info.status == "RUNNING" and "Stopped" not in run.data.tags["mlflow.note.content"]
    for step in (1200, 1201, 1201):
        second.log(step, {"loss": 1 / step})
    second.stop("enough")
    assert curve(store, first, "loss") == [(step, 1 / step) for step in range(1, 1202)]


@pytest.mark.parametrize(
    "step", ["set_registered_model_alias", "set_model_version_tag", "files_of"]
)
def test_finishing_again_after_a_crash_registers_one_version(store, trial, name, step, monkeypatch):
    def crash(*_):
        raise KeyboardInterrupt

    tracker = trial.start(store, name)
    tracker.log(1, {"test_loss": 9.0})
    summary = trial.summary(tracker, name, replace(trial.outcome, plots={}))
    owner = tracking if step == "files_of" else store.client()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, crash)
        tracker.finish(summary, {name: trial.model}, {})
    before = curve(store, tracker, "test_loss")
    again = Tracker.resume(store, tracker.run_id).finish(summary, {name: trial.model}, {})
    assert "Version 1 is the first champion" in again.analyses[name].promotion
    assert len(store.client().search_model_versions(f"name = '{name}'")) == 1
    assert store.client().get_registered_model(name).aliases == {"champion": 1}
    assert curve(store, tracker, "test_loss") == before


def test_a_dead_run_is_closed_and_a_finished_one_is_not(store, finished, trial, name):
    dead = trial.start(store, name)
    for tracker in (dead, finished[0]):
        close_run(store, tracker.run_id, "The <b>process</b> died.")
    run = store.client().get_run(dead.run_id)
    assert run.info.status == "FAILED" and run.data.tags["result"] == "The <b>process</b> died."
    assert "<" not in run.data.tags["mlflow.note.content"]
    assert store.client().get_run(finished[0].run_id).info.status == "FINISHED"
    dead.stop("enough")


def test_deleting_the_experiment_loses_neither_this_run_nor_the_next(store, trial, name):
    first = trial.start(store, name)
    store.client().delete_experiment(first.experiment_id)
    first.finish(trial.summary(first, name, Outcome()), {}, {})
    assert store.client().get_run(first.run_id).info.status == "FINISHED"
    store.client().delete_experiment(first.experiment_id)
    second = trial.start(store, name)
    second.stop("enough")
    assert second.experiment_id == first.experiment_id


def test_an_unknown_run_cannot_be_resumed(store):
    with pytest.raises(CosiloError, match="cannot open run"):
        Tracker.resume(store, "0" * 32)


def test_several_analyses_keep_their_own_names(store, trial, name):
    given = trial.study(name).model_dump(mode="json")
    parts = {"a.1": {"model": given["model"]}, "b": {"model": given["model"]}}
    study = Study.model_validate(given | {"model": None, "analyses": parts})
    tracker = Tracker.start(store, study, ["north"])
    tracker.log(1, {f"{name}.b/test_loss": 9.0})
    analyses = {
        f"{name}.{part}": AnalysisSummary("logistic", 1, Outcome(metrics={"test_loss": loss}), [])
        for part, loss in (("a.1", 0.1), ("b", 0.2))
    }
    summary = RunSummary(tracker.run_id, study.model_dump_json(), {"north": "1"}, analyses, 3, 5)
    tracker.finish(summary, dict.fromkeys(analyses, trial.model), {})
    metrics = store.client().get_run(tracker.run_id).data.metrics
    assert metrics == {f"{name}.a.1/test_loss": 0.1, f"{name}.b/test_loss": 0.2}
    assert load(store, f"{name}.a.1")[1] == f"models:/{name}.a.1/1"
    with pytest.raises(CosiloError, match="choose one of the study's analyses"):
        load(store, name)
