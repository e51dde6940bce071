"""Where MLflow keeps runs and models, and the links that open them."""

import os
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from filelock import FileLock

from ..core.atomic import private_folder, write_atomically
from ..core.errors import CosiloError

if TYPE_CHECKING:
    from mlflow import MlflowClient

# MLflow reads these as it is imported, and every module here imports this one first.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")  # its own 7 take four minutes
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

# MLflow's modules import each other in circles, which two threads at once can break.
LOADING = threading.Lock()

_VIEW = "?workflowType=machine_learning"
_PATHS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
# A deleted version stays if it is the last, so that its number is not given again.
_LEFTOVERS = """
pragma foreign_keys = on;
begin immediate;
create temp view gone as select name, version from model_versions as own
    where current_stage = 'Deleted_Internal'
    and version < (select max(version) from model_versions where name = own.name);
delete from model_version_tags where (name, version) in gone;
delete from model_versions where (name, version) in gone;
delete from inputs where source_type = 'RUN_OUTPUT'
    and source_id not in (select run_uuid from runs);
commit;
"""


class Store:
    """The server that `MLFLOW_TRACKING_URI` names, or else SQLite and files under `home`."""

    def __init__(self, home: Path) -> None:
        self.home = home.resolve()
        self.database = self.home / "mlflow.db"
        self.artifacts = self.home / "artifacts"
        given = os.environ.get("MLFLOW_TRACKING_URI")
        self.outside = bool(given)
        self.uri = given or f"sqlite:///{quote(str(self.database))}"
        self._client: MlflowClient | None = None

    @property
    def served(self) -> bool:
        """Whether a server stands before the database, with its own UI and place for files."""
        return urlsplit(self.uri).scheme in ("http", "https", "databricks")

    @property
    def empty(self) -> bool:
        return not self.outside and not self.database.exists()

    def lock(self) -> FileLock:
        """Keeps this home's other processes out of a step that reads and then writes."""
        return FileLock(private_folder(self.home) / "mlflow.lock")

    def client(self) -> "MlflowClient":
        if self._client is None:
            with LOADING:
                self._client = self._client or self._open()
        return self._client

    def _open(self) -> "MlflowClient":
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        if self.empty:
            with self.lock():
                if self.empty:
                    self._create()
        if not self.outside:
            self._relocate()
        try:
            client = MlflowClient(self.uri, self.uri)
            if self.served:
                client.search_experiments(max_results=1)
        except (MlflowException, SQLAlchemyError) as error:
            remedy = (
                "Check MLFLOW_TRACKING_URI, and that its server is up."
                if self.outside
                else f"Restore {self.database} from a backup, or move it away to start afresh."
            )
            cause = str(error).partition("\n")[0]
            raise CosiloError(f"MLflow's store cannot be opened: {cause}\n{remedy}") from None
        return client

    def _relocate(self) -> None:
        """MLflow records absolute paths and cannot change them, but a home can be moved."""
        here = self.artifacts.as_uri()
        with suppress(sqlite3.Error), closing(sqlite3.connect(self.database, timeout=60)) as store:
            query = "select artifact_location from experiments where experiment_id = 0"
            for (default,) in store.execute(query).fetchall():
                if (old := default.removesuffix("/0")) != here and old.startswith("file:"):
                    with store:
                        for table, column in _PATHS:
                            store.execute(
                                f"update {table} set {column} = :here || substr({column}, :end) "
                                f"where substr({column}, 1, :end) = :old || '/'",
                                {"here": here, "old": old, "end": len(old) + 1},
                            )

    def drop_leftovers(self) -> None:
        """The rows of deleted runs and versions, which no command of MLflow's removes."""
        with closing(sqlite3.connect(self.database, timeout=60)) as store:
            store.executescript(_LEFTOVERS)

    def _create(self) -> None:
        """MLflow's own migrations, run in memory: faster, and a crash leaves no half of a store."""
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        # MLflow keeps one engine for each URI, so the query sets this one apart from a user's.
        uri, files = "sqlite:///:memory:?timeout=6", self.artifacts.as_uri()
        engine = SqlAlchemyStore(uri, files).engine  # type: ignore[no-untyped-call]
        try:
            write_atomically(self.database, engine.raw_connection().serialize())
        finally:
            engine.dispose()

    def run_url(self, base_url: str, experiment_id: str, run_id: str) -> str:
        return f"{base_url.rstrip('/')}/#/experiments/{experiment_id}/runs/{run_id}{_VIEW}"

    def home_url(self, base_url: str) -> str:
        return f"{base_url.rstrip('/')}/#/experiments{_VIEW}"
