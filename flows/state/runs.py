"""The coordinator's record of each run, from which one is resumed or found to have died."""

import math
import time
from pathlib import Path
from typing import Literal

from pydantic import Field

from ...core.errors import CosiloError
from ...core.record import Record
from ...silos.messages import Proposal
from .home import Home

KEPT_DAYS = 7  # the checkpoints of a run that could be resumed
Status = Literal["running", "finished", "skipped", "failed", "cancelled", "paused", "interrupted"]
_STOPPED = {
    "cancelled": "The run was cancelled. To carry on, run `cosilo resume {}`.",
    "paused": "The run was paused. To carry on, press Resume in Prefect or run `cosilo resume {}`.",
    "interrupted": "Its process died. Run `cosilo resume {}`.",
}


class Run(Record):
    id: str  # MLflow's
    name: str  # the study's
    study: str  # JSON
    silos_folder: str | None  # of a rehearsal
    scheduled: bool = False
    analyst: str | None = None  # who asked for it, if not the coordinator
    registers: bool = True  # its models
    started: float = Field(default_factory=time.time)
    stopped: float = 0  # when it last did, short of finishing
    status: Status = "running"
    reason: str = ""
    resumable: bool = True  # if it has not finished: whether its checkpoints are kept
    closed: bool = False  # in Prefect and MLflow too
    flow_run: str | None = None  # Prefect's, for the latest attempt
    resumes: int = 0  # by `cosilo up`, since the run last moved on
    proposal: Proposal | None = None
    min_silos: int = 0
    min_cell: int = 0
    versions: dict[str, int] = {}  # of its methods, by kind
    champions: dict[str, int] = {}  # the version that each new model is measured against

    @property
    def is_rehearsal(self) -> bool:
        return self.silos_folder is not None

    @property
    def title(self) -> str:
        """The name of its flow runs."""
        return f"{self.name} {self.id[:8]}"

    def folder(self, home: Home) -> Path:
        return home.runs / self.id

    def save(self, home: Home) -> None:
        self.write(self.folder(home) / "run.json")

    def stop(self, status: Status, reason: str = "") -> None:
        self.status, self.closed, self.stopped = status, False, time.time()
        self.reason = reason or _STOPPED[status].format(self.id)

    def cancelled_since(self, moment: float) -> bool:
        """A time that is still to come was written before the clock was set back."""
        return self.status == "cancelled" and moment < self.stopped <= time.time()

    def discard(self, home: Home) -> None:
        """Delete its checkpoints and totals, which are finer than its results."""
        for file in self.folder(home).iterdir():
            if file.suffix not in (".json", ".jsonl"):
                file.unlink()

    def has_expired(self, home: Home) -> bool:
        files = [*self.folder(home).glob("checkpoint-*"), *self.folder(home).glob("totals-*")]
        age = time.time() - max((file.stat().st_mtime for file in files), default=math.inf)
        return age > KEPT_DAYS * 86400

    def repeats(self, home: Home) -> bool:
        """Whether it is a scheduled run of a study that has run before."""
        runs = all_runs(home) if self.scheduled else []
        return any(run.name == self.name and run.status == "finished" for run in runs)

    @property
    def lock_name(self) -> str:
        return f"run-{self.id}"

    def left_open(self, home: Home) -> bool:
        """Whether its process is gone without having closed it."""
        return not self.closed and not home.is_locked(self.lock_name)


def all_runs(home: Home) -> list[Run]:
    return sorted(Run.survey(home.runs, "*/run.json")[0], key=lambda run: run.started)


def damaged_runs(home: Home) -> list[str]:
    faults = Run.survey(home.runs, "*/run.json")[1]
    return [f"{fault} Or delete {file.parent}." for file, fault in faults.items()]


def find_run(home: Home, reference: str) -> Run:
    """By its id, the start of that, or a study's name for its latest run."""
    if reference.isalnum() and (run := Run.read(home.runs / reference[:64] / "run.json")):
        return run
    runs = all_runs(home)
    named = [run for run in runs if run.name == reference]
    found = named[-1:] or [run for run in runs if reference and run.id.startswith(reference)]
    if len(found) != 1:
        many = "More than one run" if found else "No run"
        raise CosiloError(f"{many} matches {reference!r}. `cosilo status` lists the runs.")
    return found[0]
