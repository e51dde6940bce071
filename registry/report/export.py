"""Copying a run's report and tables out of MLflow."""

import re
import tempfile
from pathlib import Path

from ...core.errors import CosiloError
from ..store import Store
from ..summary import PLOTS, REPORT, TABLES

_MARK = b'<meta name="generator" content="cosilo">'


def find_run(store: Store, prefix: str) -> str:
    """The one run whose id begins so."""
    found: list[str] = []
    if re.fullmatch("[0-9a-f]{1,32}", prefix) and not store.empty:
        client = store.client()
        experiments = [e.experiment_id for e in client.search_experiments(max_results=50_000)]
        runs = client.search_runs(experiments, f"attributes.run_id LIKE '{prefix}%'", max_results=5)
        found = [run.info.run_id for run in runs]
    if not found:
        raise CosiloError(
            f"No run's id begins with {prefix!r}, and no study of that name has run. "
            "`cosilo status` lists the runs."
        )
    if len(found) > 1:
        raise CosiloError(f"Several runs begin with {prefix!r}; choose from: {', '.join(found)}")
    return found[0]


def _spare_other_files(out: Path, names: list[str]) -> None:
    """An earlier report may be replaced, but not a file that only shares a table's name."""
    if (out / REPORT).is_file() and _MARK in (out / REPORT).read_bytes():
        return
    for name in names:
        if (out / name).exists():
            raise CosiloError(f"The report would replace {out / name}. Choose another folder.")


def report_files(store: Store, run_id: str) -> dict[str, bytes]:
    """report.html, the CSV tables and the SVG plots, by name."""
    run_id = find_run(store, run_id)
    client = store.client()
    if REPORT not in {file.path for file in client.list_artifacts(run_id)}:
        state = {
            "RUNNING": "it has not ended. Wait for it, or resume it",
            "FINISHED": "its files are missing. Restore them, or run the study again",
        }.get(client.get_run(run_id).info.status, "it did not finish. Resume it, or run it again")
        raise CosiloError(f"Run {run_id} has no report: {state}.")
    paths = [
        REPORT,
        *(f.path for kind in (TABLES, PLOTS) for f in client.list_artifacts(run_id, kind)),
    ]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(client.download_artifacts(run_id, path, folder)) for path in paths]
        return {file.name: file.read_bytes() for file in files}


def save_report(files: dict[str, bytes], out: Path) -> list[Path]:
    try:
        _spare_other_files(out, list(files))
        out.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (out / name).write_bytes(content)
    except OSError as error:
        raise CosiloError(
            f"The report cannot be written to {out}: {error.strerror}. Choose another folder."
        ) from None
    return [out / name for name in files]
