"""MLflow's UI in one process, on loopback: `python -m cosilo.registry.ui HOME DESCRIPTOR`."""

import logging
import os
import socket
import sys
import warnings
from pathlib import Path
from typing import Any

from ..core.errors import CosiloError
from .store import Store

# A first visit would open on the GenAI view, with an assistant over a quarter of the page.
_FIRST_VISIT = b"""<head><script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";
</script>"""


def _application() -> Any:
    from flask import Response, request
    from mlflow.server import app as pages
    from mlflow.server.assistant.api import assistant_router
    from mlflow.server.fastapi_app import create_fastapi_app

    @pages.after_request
    def first_visit(response: Response) -> Response:
        if request.path == "/" and response.status_code == 200:
            response.direct_passthrough = False
            response.set_data(response.get_data().replace(b"<head>", _FIRST_VISIT, 1))
        return response

    # The assistant runs commands for whoever reaches the port, and sends runs to outside services.
    assistant_router.routes.clear()
    return create_fastapi_app(pages)


def serve(store: Store, listener: socket.socket) -> None:
    import uvicorn

    os.environ.update(
        # What `mlflow server` hands to its workers.
        _MLFLOW_SERVER_FILE_STORE=store.uri,
        _MLFLOW_SERVER_REGISTRY_STORE=store.uri,
        _MLFLOW_SERVER_ARTIFACT_ROOT=store.artifacts.as_uri(),
        _MLFLOW_SGI_NAME="uvicorn",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        MLFLOW_ENABLE_AI_GATEWAY="false",
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_MODEL_CATALOG_URI="",
    )
    store.client()
    warnings.filterwarnings("ignore", "starlette.middleware.wsgi is deprecated")
    # The page asks for a signed link before each file, and then fetches the file itself.
    logging.getLogger("mlflow.server.handlers").addFilter(
        lambda record: "Presigned download is not supported" not in record.getMessage()
    )
    config = uvicorn.Config(
        _application(),
        lifespan="off",  # it would start job executors, and tidy up other servers' containers
        log_level="warning",
        timeout_graceful_shutdown=2,
    )
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    try:
        serve(Store(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])))
    except CosiloError as error:
        sys.exit(str(error))
