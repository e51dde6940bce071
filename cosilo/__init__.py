"""Cross-silo federated learning, in which the coordinator only ever learns sums.

These names are the whole public API. Each loads what it needs when it is called.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .core.errors import CosiloError
from .result import Analysis, Result

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

    from .learning.method.study import Study
    from .services.readiness import Readiness

__all__ = [
    "Analysis",
    "CosiloError",
    "Result",
    "cancel",
    "check",
    "export",
    "predict",
    "resume",
    "run",
]


def run(
    study: str | Path | Mapping[str, Any],
    silos: str | Path | None = None,
    *,
    quiet: bool = False,
    register: bool = True,
) -> Result:
    """Run a study: on the hub's silos, or on the silo files in the folder `silos`.

    `study` is a file, or a dictionary of the same keys. Without `register`, the run and its scores
    are kept, and its model is not. Nor is a rehearsal's on an analyst's machine, where a model's
    name always means the hub's.
    """
    from .analyst import remote_hub
    from .flows.state.events import Note
    from .flows.state.home import Home
    from .services.launch import launch
    from .services.progress import progress

    def load() -> Study:
        from .studies import load_study

        return load_study(study)

    with progress(quiet) as show:
        if silos is None and (hub := remote_hub()):
            return hub.run(load(), register, show)
        home, folder = Home.default(), None if silos is None else Path(silos)
        if register and home.is_analysts:
            show(Note(text="This rehearsal keeps no model. `cosilo ui --local` shows its scores."))
        file = None if isinstance(study, Mapping) else Path(study)
        registers = register and not home.is_analysts
        return launch(home, load, folder, show, registers=registers, study_file=file)


def resume(run: str, *, quiet: bool = False) -> Result:
    """Carry on a run from its last checkpoint, given its id or its study's name."""
    asked = time.time()  # before the imports, which a cancel may overtake
    from .analyst import remote_hub
    from .flows.run.order import Resume
    from .flows.state.home import Home
    from .flows.state.runs import find_run
    from .learning.method.study import Study
    from .services.launch import launch
    from .services.progress import progress

    if hub := remote_hub(run):
        with progress(quiet) as show:
            return hub.resume(run, asked, show)
    home = Home.default()
    found = find_run(home, run)
    silos = None if found.silos_folder is None else Path(found.silos_folder)
    study = Study.model_validate_json(found.study)
    with progress(quiet) as show:
        return launch(home, lambda: study, silos, show, resume=Resume(run=found.id, asked=asked))


def cancel(run: str) -> str:
    """Stop a run that is under way, given its id or its study's name. Gives its id."""
    from .analyst import remote_hub
    from .flows.state.home import Home
    from .flows.state.runs import find_run
    from .services.cancelling import cancel

    if hub := remote_hub(run):
        return hub.cancel(run)
    return cancel(home := Home.default(), find_run(home, run).id)


def check(study: str | Path | Mapping[str, Any], silos: str | Path | None = None) -> Readiness:
    """Who is ready for a study, and who would refuse it and why."""
    from pydantic import TypeAdapter

    from .analyst import remote_hub
    from .flows.state.home import Home
    from .services.readiness import Readiness, readiness
    from .studies import load_study

    if silos is None and (hub := remote_hub()):
        return TypeAdapter(Readiness).validate_json(hub.check(load_study(study)))
    folder = None if silos is None else Path(silos)
    return readiness(Home.default(), load_study(study), folder)


def export(model: str, file: str | Path) -> str:
    """Write a model as `.onnx`, or a network's `state_dict` as `.safetensors`. Gives its URI."""
    from .registered import find_model
    from .registry.export.files import format_of, write_model

    format_of(Path(file))  # before MLflow is loaded
    found, uri = find_model(model)
    write_model(found, uri, Path(file))
    return uri


def predict(
    model: str, rows: str | Path | pl.DataFrame | pd.DataFrame, files: str | Path | None = None
) -> pl.DataFrame:
    """One row for each of a file or a frame. `model` is a study's name or a `models:/` URI.

    Paths of images start from `files`: by default the file's folder, or the working one.
    """
    import polars as pl

    from .core.images import Folder
    from .learning.predict import predict
    from .registered import find_model
    from .silos.tables.prediction import predict_file

    found, _ = find_model(model)
    if isinstance(rows, str | Path):
        return predict_file(found, Path(rows), files=Path(files) if files else None)
    frame = rows if isinstance(rows, pl.DataFrame) else pl.from_pandas(rows)
    return predict(found, frame, Folder(Path(files or "."), confined=False))
