"""One run of a study in MLflow, from its settings to its report."""

import json
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import datetime
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import quote

from pydantic_core import to_jsonable_python

from ..core.errors import CosiloError
from ..learning.method.study import Study
from ..learning.model import Model
from .batches import Batches, chunks
from .candidates import log_candidates
from .models.promotion import Comparison
from .models.versions import register, spent
from .report import plots
from .report.page import files_of, template
from .store import LOADING, Store
from .summary import REPORT, SUMMARY, RunSummary, part
from .text import key, markdown

if TYPE_CHECKING:
    from mlflow.entities import Run

T = TypeVar("T")

FORMAT = 1  # of summary.json
_NOTE = "mlflow.note.content"
_PURPOSE, _RESULT = "purpose", "result"
_MOST_PARAMS = 100  # MLflow's limit for one batch
_LONGEST_PARAM, _LONGEST_TAG = 6000, 8000


@cache
def warm_up() -> None:
    """Loads what `Tracker.finish` needs."""
    plots.warm_up()
    template()
    with LOADING:
        import_module("mlflow.pyfunc")


def _settings(prefix: str, given: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in given.items():
        if isinstance(value, dict) and name not in ("features", "where", "bounds", "initial"):
            yield from _settings(f"{prefix}{name}.", value)
        elif value not in (None, {}, [], ""):
            yield _setting(prefix + name, list(value) if name == "features" else value)


def _setting(name: str, value: object) -> tuple[str, str]:
    """A value that must be cut ends in a checksum, so that two runs still differ in it."""
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    if len(text) > _LONGEST_PARAM:
        text = f"{text[: _LONGEST_PARAM - 12]}... {zlib.crc32(text.encode()):08x}"
    return key(name), text


def _params(study: Study, silos: list[str]) -> dict[str, str]:
    settings = to_jsonable_python(study.model_dump(exclude={"purpose"})) | {"silos": silos}
    features = (
        _setting(f"features.{name}.{setting}", value)
        for name, feature in study.features.items()
        for setting, value in feature.stated().items()
    )
    return dict([*_settings("", settings), *features])


def _experiment(store: Store, study: Study) -> str:
    client = store.client()
    with store.lock():
        found = client.get_experiment_by_name(study.name)
        if found is None:
            # Left to itself, a bare database would keep files in the working folder.
            folder = None if store.served else (store.artifacts / study.name).as_uri()
            tags = {"mlflow.experimentKind": "custom_model_development"}
            if study.purpose:
                tags[_NOTE] = markdown(study.purpose[:600])
            return client.create_experiment(study.name, folder, tags)
        if found.lifecycle_stage == "deleted":
            client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)


def _paragraphs(store: Store, run: "Run", tags: dict[str, str], finished: bool) -> list[str]:
    """The links come first, since MLflow folds a long description."""
    links = []
    if finished:
        for label, page in (("Report", f"artifacts/{REPORT}"), ("Curves", "model-metrics")):
            url = store.run_url("", run.info.experiment_id, f"{run.info.run_id}/{page}")
            links.append(f"[{label}]({url.lstrip('/')})")
    if url := tags.get("prefect_url", ""):
        links.append(f"[This run in Prefect]({quote(url, safe=':/?=&#%[]')})")
    lines = [markdown(tags.get(name, "")[:600]) for name in (_PURPOSE, _RESULT)]
    return [paragraph for paragraph in (" · ".join(links), *lines) if paragraph]


def _describe(store: Store, run_id: str, news: dict[str, str], finished: bool = False) -> None:
    """Sets some of the run's tags, and words its description from them, above any user's text."""
    from mlflow.entities import RunTag

    client = store.client()
    run = client.get_run(run_id)
    tags = run.data.tags
    ours = {*_paragraphs(store, run, tags, True), *_paragraphs(store, run, tags, False)}
    theirs = "\n".join(line for line in tags.get(_NOTE, "").splitlines() if line not in ours)
    note = "\n\n".join([*_paragraphs(store, run, tags | news, finished), theirs.strip()]).strip()
    if len(note) > _LONGEST_TAG:
        note = theirs
    changed = [RunTag(*tag) for tag in (news | {_NOTE: note}).items()]
    for batch in chunks(changed, _MOST_PARAMS):
        client.log_batch(run_id, tags=batch, synchronous=True)


def close_run(store: Store, run_id: str, reason: str, status: str = "FAILED") -> None:
    """Ends a run that is still open, or one that was cancelled after its process died."""
    client = store.client()
    info = client.get_run(run_id).info
    is_cancelled = (info.status, status) == ("FAILED", "KILLED")
    is_open = info.status in ("RUNNING", "SCHEDULED")
    if (is_open or is_cancelled) and info.lifecycle_stage == "active":
        _describe(store, run_id, {_RESULT: reason[:2000]})
        client.set_terminated(run_id, status)


class Tracker:
    def __init__(self, store: Store, experiment_id: str, run_id: str) -> None:
        self.store, self.experiment_id, self.run_id = store, experiment_id, run_id
        self._batches = Batches(store.client(), run_id)

    @classmethod
    def start(
        cls, store: Store, study: Study, silos: list[str], analyst: str | None = None
    ) -> Self:
        client, experiment_id = store.client(), _experiment(store, study)
        from mlflow.entities import Param

        tags = {"mlflow.source.name": "cosilo", "mlflow.source.type": "JOB"}
        if analyst:
            tags |= {"mlflow.user": analyst, "analyst": analyst}
        if study.purpose:
            tags |= {_PURPOSE: study.purpose, _NOTE: markdown(study.purpose[:600])}
        name = f"{study.name} {datetime.now():%Y-%m-%d %H:%M:%S}"
        run_id = client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
        params = [Param(*setting) for setting in _params(study, silos).items()]
        for batch in chunks(params, _MOST_PARAMS):
            client.log_batch(run_id, params=batch, synchronous=True)
        client.log_text(run_id, study.model_dump_json(indent=2), "study.json")
        tracker = cls(store, experiment_id, run_id)
        tracker._batches.start()
        return tracker

    @classmethod
    def resume(cls, store: Store, run_id: str) -> Self:
        client = store.client()
        from mlflow.exceptions import MlflowException

        try:
            run = client.get_run(run_id)
        except MlflowException as error:
            raise CosiloError(
                f"MLflow cannot open run {run_id}: {error} Use the store that the run began with, "
                "or run the study afresh."
            ) from None
        tracker = cls(store, run.info.experiment_id, run_id)
        tracker._restore()
        client.update_run(run_id, "RUNNING")
        if _RESULT in run.data.tags:
            _describe(store, run_id, {_RESULT: ""})
        tracker._batches.recall()
        tracker._batches.start()
        return tracker

    def _restore(self) -> None:
        client = self.store.client()
        if client.get_run(self.run_id).info.lifecycle_stage == "deleted":
            if client.get_experiment(self.experiment_id).lifecycle_stage == "deleted":
                client.restore_experiment(self.experiment_id)
            else:
                client.restore_run(self.run_id)

    def link(self, prefect_run_id: str, prefect_url: str) -> None:
        tags = {"prefect_run_id": prefect_run_id, "prefect_url": prefect_url}
        _describe(self.store, self.run_id, tags)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._batches.add(step, metrics)

    def finish(
        self, summary: RunSummary, models: dict[str, Model], compared: dict[str, Comparison]
    ) -> RunSummary:
        """Stores the results and ends the run. After a crash it can be called again."""
        client = self.store.client()
        self._restore()
        self._batches.close(_final_metrics(summary))
        registered = {
            name: register(self.store, summary, name, model, compared.get(name))
            for name, model in models.items()
        }
        summary = replace(summary, analyses=summary.analyses | registered)
        log_candidates(self.store, self.experiment_id, summary)
        files = files_of(summary, client.get_run(self.run_id).info.start_time)
        stored = {"format": FORMAT} | asdict(summary) | {"study": json.loads(summary.study)}
        files[SUMMARY] = json.dumps(stored)
        with tempfile.TemporaryDirectory() as folder:
            for name, text in files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(text.encode())
            client.log_artifacts(self.run_id, folder)
        result = " ".join(
            f"{part(summary, name)}: {analysis.failure or analysis.promotion}".removeprefix(": ")
            for name, analysis in summary.analyses.items()
            if analysis.failure or name in registered
        )
        _describe(self.store, self.run_id, _facts(summary) | {_RESULT: result[:2000]}, True)
        client.set_terminated(self.run_id, "FINISHED")
        return summary

    def stop(self, reason: str, status: str = "FAILED") -> None:
        """End a run that has no results."""
        try:
            self._batches.close({})
        finally:
            close_run(self.store, self.run_id, reason, status)


def _named(summary: RunSummary, name: str, values: dict[str, T]) -> dict[str, T]:
    prefix = f"{name}/" if part(summary, name) else ""
    return {prefix + label: value for label, value in values.items()}


def _final_metrics(summary: RunSummary) -> dict[str, float]:
    each = (_named(summary, name, part.outcome.metrics) for name, part in summary.analyses.items())
    return {label: value for metrics in each for label, value in metrics.items()}


def _facts(summary: RunSummary) -> dict[str, str]:
    """Tags rather than metrics: as charts of one bar, they would push the curves out of sight."""
    facts = {"privacy": spent(summary)}
    for name, analysis in summary.analyses.items():
        counts = {"rounds": analysis.rounds, "rows": analysis.outcome.rows}
        facts |= _named(summary, name, {k: str(n) for k, n in counts.items() if n is not None})
    return facts
