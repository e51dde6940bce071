"""Loading Prefect for a run, with none of the settings that a user keeps for other flows."""

import os
from contextlib import chdir
from importlib import import_module

import certifi

from ...core.atomic import write_atomically
from ..state.home import Home
from .api import PrefectServer

_KEPT = ("PREFECT_API_", "PREFECT_CLIENT_")  # how to reach an outside server


def load_prefect(home: Home, server: PrefectServer) -> None:
    """Prefect reads its settings as it is imported, from the working folder's files too."""
    for name in [n for n in os.environ if n.startswith("PREFECT_") and not n.startswith(_KEPT)]:
        del os.environ[name]
    os.environ.update(
        PREFECT_HOME=str(home.folder("prefect")),
        PREFECT_API_URL=server.api_url,
        PREFECT_LOGGING_LEVEL="WARNING",
        PREFECT_LOGGING_TO_API_ENABLED="false",  # the run's own lines are its log
        PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED="false",
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
        PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS="false",
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
    )
    if server.password:
        os.environ["PREFECT_API_AUTH_STRING"] = server.password
    if server.api_url.startswith("http:"):
        # Each of a run's four clients would take 25 ms to load certificates that it never needs.
        first = "".join(certifi.contents().partition("-----END CERTIFICATE-----")[:2])
        if not (file := home.folder("prefect") / "unused.pem").exists():
            write_atomically(file, first.encode())
        os.environ["PREFECT_API_SSL_CERT_FILE"] = str(file)
    with chdir(home.folder("prefect")):
        import_module("prefect.context")
