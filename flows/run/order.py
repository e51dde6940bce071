"""What a run's process is told to do."""

from pydantic import BaseModel

from ..prefect.api import PrefectServer


class Resume(BaseModel):
    run: str  # its id
    asked: float  # when. A later cancel holds against it.


class Order(BaseModel):
    home: str
    hub: str  # its folder: the home's own, or a rehearsal's
    prefect: PrefectServer
    mlflow_url: str
    study: str  # JSON
    study_file: str | None = None  # in its place, for a warm worker to read
    silos_folder: str | None = None
    silos: list[str] = []  # of a rehearsal, which are still starting
    registers: bool = True  # its models
    analyst: str | None = None  # who asked for it, if not the coordinator
    resume: Resume | None = None
    flow_run: str | None = None  # one that Prefect has scheduled
