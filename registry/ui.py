"""MLflow's UI in one process, on loopback: `python -m cosilo.registry.ui HOME PORT`."""

import os
import sys
from pathlib import Path

from ..privacy.errors import CosiloError
from .store import Store


def serve(store: Store, port: int) -> None:
    import uvicorn

    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    store.client()
    # What `mlflow server` hands to its workers, less the workers.
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=store.uri,
        _MLFLOW_SERVER_REGISTRY_STORE=store.uri,
        _MLFLOW_SERVER_ARTIFACT_ROOT=store.artifacts.as_uri(),
        _MLFLOW_SGI_NAME="uvicorn",
    )
    uvicorn.run(
        "mlflow.server.fastapi_app:app", host="127.0.0.1", port=port, workers=1, log_level="warning"
    )


if __name__ == "__main__":
    try:
        serve(Store(Path(sys.argv[1])), int(sys.argv[2]))
    except CosiloError as error:
        sys.exit(str(error))
