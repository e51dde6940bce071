"""The hub's MLflow in an analyst's browser, through a port on their own loopback.

Every address begins with a secret, which other users of the machine and other web pages lack. A
cookie would not do: browsers send those to every port of a host.
"""

import hmac
import secrets
import shutil
import socket
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pydantic import ValidationError

from ..core.errors import CosiloError
from .client import RemoteHub
from .messages import Preface, Visit

_MOST_BYTES = 1 << 20  # of a request's body
_GUARDS = {
    "Referrer-Policy": "no-referrer",  # a link to elsewhere would carry the secret
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "SAMEORIGIN",
}


class _Viewer(ThreadingHTTPServer):
    def __init__(self, hub: RemoteHub, listener: socket.socket) -> None:
        super().__init__(listener.getsockname(), _Request, bind_and_activate=False)
        self.socket.close()
        self.socket, self.hub, self.secret = listener, hub, secrets.token_urlsafe(24)


class _Request(BaseHTTPRequestHandler):
    server: _Viewer
    timeout = 60

    def log_message(self, format: str, *args: object) -> None:
        """Nothing is logged, since each path holds the secret."""

    def _begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (headers | _GUARDS).items():
            self.send_header(name, value)
        self.end_headers()

    def _refuse(self, reason: object) -> None:
        self._begin(HTTPStatus.FORBIDDEN, {"Content-Type": "text/plain; charset=utf-8"})
        self.wfile.write(str(reason).encode())

    def _visit(self) -> Visit:
        secret, _, target = self.path.removeprefix("/").partition("/")
        if not hmac.compare_digest(secret.encode(), self.server.secret.encode()):
            raise CosiloError("Open the link that `cosilo ui` printed.")
        with suppress(ValueError, ValidationError):
            if 0 <= (size := int(self.headers.get("Content-Length", 0))) <= _MOST_BYTES:
                given = {"method": self.command, "body": self.rfile.read(size).decode()}
                return Visit.model_validate(given | {"target": f"/{target}"})
        raise CosiloError("Through the hub, MLflow is for browsing alone.")

    def do_GET(self) -> None:
        has_begun = False
        with suppress(OSError):  # the browser has moved on
            try:
                visit = self._visit()
                with self.server.hub.asking("browse", visit) as page:
                    preface, has_begun = Preface.model_validate_json(page.readline()), True
                    self._begin(preface.status, preface.headers)
                    shutil.copyfileobj(page, self.wfile)
            except CosiloError as error:
                if not has_begun:
                    self._refuse(error)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET


def view(hub: RemoteHub, listener: socket.socket, ready: Callable[[str], None]) -> None:
    """Serves until it is interrupted. `ready` is given the address."""
    with hub.asking("browse", Visit(method="GET", target="/version")) as page:
        page.read()  # so that any refusal is told here, and not by a blank page
    viewer, (host, port) = _Viewer(hub, listener), listener.getsockname()
    ready(f"http://{host}:{port}/{viewer.secret}")
    viewer.serve_forever()
