"""MLflow for analysts: only the requests that are listed here, none of which changes anything."""

import base64
import json
import os
import re
from urllib.parse import parse_qsl, unquote

import aiohttp
from aiohttp import web
from yarl import URL

from ...analyst.messages import Preface, Visit
from ...core.errors import CosiloError
from ...flows.state.home import Home
from ...registry.store import Store
from ...registry.summary import REPORT
from ..servers import mlflow_url

_API = r"/ajax-api/2\.0/mlflow"
_READING = {
    "GET": (
        r"/|/version|/static-files/.+|/ajax-api/3\.0/mlflow/server-info",
        r"/get-artifact|/model-versions/get-artifact",
        rf"{_API}-artifacts/artifacts(/.+)?",
        rf"{_API}/(artifacts/list|runs/get|experiments/(get|get-by-name|search))",
        rf"{_API}/metrics/get-history(-bulk|-bulk-interval)?",
        rf"{_API}/logged-models/[\w-]+(/artifacts/(directories|files))?",
        rf"{_API}/model-versions/(get|get-download-uri|search)",
        rf"{_API}/registered-models/(alias|get|get-latest-versions|search)",
    ),
    "POST": (
        rf"{_API}/(experiments|logged-models|runs)/search",
        rf"{_API}/(experiments/search-datasets|registered-models/get-latest-versions)",
        "/graphql",  # whose schema only reads: its two "mutations" are searches
    ),
}
_SIGNED_LINK = re.compile(r"artifacts/presigned[-/]|[?&]presigned=")
# The answers that hold a run's description or its report, and the link in each of those.
_WITH_LINKS = re.compile(rf"{_API}/runs/|/graphql|.*[/=]{re.escape(REPORT)}(&|$)")
_TO_PREFECT = re.compile(
    rb'( (\xc2\xb7|\\u00b7) )?\[This run in Prefect\]\([^()"\\]*\)'
    rb"|<a [^<>]*>This run in Prefect</a>"
)
_PATH_KEYS = ("path", "artifact_file_path", "artifact_directory_path")
_HEADERS = ("Content-Type", "Content-Length", "Content-Disposition", "Cache-Control")
_PATIENCE = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)


def _climbs(path: str) -> bool:
    return ".." in re.split(r"[/\\]", path)


def is_reading(visit: Visit) -> bool:
    encoded, _, query = visit.target.partition("?")
    path, files = unquote(encoded), (v for key, v in parse_qsl(query) if key in _PATH_KEYS)
    return bool(
        re.fullmatch(r"[!-~]+", visit.target)
        and not re.search("[%#?]", path)
        and not any(map(_climbs, (path, *files)))
        and any(re.fullmatch(pattern, path) for pattern in _READING[visit.method])
    )


def without_prefect(content: bytes) -> bytes:
    """An analyst cannot reach Prefect, so a link to it would lead nowhere."""
    return _TO_PREFECT.sub(b"", content)


def _login() -> dict[str, str]:
    """The header that logs in to an outside server, from MLflow's own variables."""
    user, password = (os.environ.get(f"MLFLOW_TRACKING_{k}") for k in ("USERNAME", "PASSWORD"))
    if user and password:
        return {
            "Authorization": f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"
        }
    token = os.environ.get("MLFLOW_TRACKING_TOKEN")
    return {"Authorization": f"Bearer {token}"} if token else {}


def _refusal(status: int, code: str, message: str) -> web.Response:
    """An error, in the form that MLflow's pages read."""
    preface = Preface(status=status, headers={"Content-Type": "application/json"})
    why = json.dumps({"error_code": code, "message": message})
    return web.Response(body=preface.line() + why.encode())


async def browse(home: Home, visit: Visit, request: web.Request) -> web.StreamResponse:
    if _SIGNED_LINK.search(unquote(visit.target)):  # the page then asks for the file itself
        return _refusal(501, "NOT_IMPLEMENTED", "Files come through the hub.")
    if not is_reading(visit):
        return _refusal(403, "PERMISSION_DENIED", "Analysts can only browse MLflow.")
    store, response = Store(home.path), web.StreamResponse()
    server, headers = (store.uri, _login()) if store.served else (mlflow_url(home), {})
    if visit.method == "POST":
        headers["Content-Type"] = "application/json"
    try:
        async with aiohttp.request(
            visit.method,
            URL(server.rstrip("/") + visit.target, encoded=True),
            data=visit.body.encode() if visit.method == "POST" else None,
            headers=headers | {"Accept-Encoding": "identity"},
            allow_redirects=False,
            timeout=_PATIENCE,
        ) as page:
            kept = {name: page.headers[name] for name in _HEADERS if name in page.headers}
            if _WITH_LINKS.match(visit.target):
                kept["Content-Length"] = str(len(content := without_prefect(await page.read())))
                return web.Response(body=Preface(status=page.status, headers=kept).line() + content)
            await response.prepare(request)
            await response.write(Preface(status=page.status, headers=kept).line())
            async for chunk in page.content.iter_any():
                await response.write(chunk)
    except aiohttp.ClientError:
        if response.prepared:
            raise
        raise CosiloError("MLflow does not answer. Try again, or tell the coordinator.") from None
    return response
