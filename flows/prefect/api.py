"""Prefect's REST API, for callers that should not wait for Prefect itself to be imported."""

import base64
import os
import secrets
import time
from typing import Any, Self

from pydantic import BaseModel

from ...core.atomic import write_atomically
from ...core.errors import CosiloError
from ..state.home import Home

FLOW_NAME = "cosilo study"
ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
_START_SECONDS = 180
_PAUSES = (0.1, 0.3, 1, 2, 4, 8, 0)  # between tries while its database is busy


def password_of(home: Home) -> str:
    """As `user:password`. Whoever reaches a Prefect server can have commands run, so ours asks."""
    file = home.folder("prefect") / "password"
    with home.lock("prefect-password"):
        if not file.exists():
            write_atomically(file, f"cosilo:{secrets.token_urlsafe(24)}".encode())
    return file.read_text().strip()


class PrefectServer(BaseModel):
    api_url: str
    ui_url: str
    password: str | None = None
    key: str | None = None
    temporary: bool = False  # it ends with the command that started it

    @classmethod
    def outside(cls) -> Self | None:
        if not (url := os.environ.get("PREFECT_API_URL", "").rstrip("/")):
            return None
        return cls(
            api_url=url,
            ui_url=os.environ.get("PREFECT_UI_URL") or url.removesuffix("/api"),
            password=os.environ.get("PREFECT_API_AUTH_STRING"),
            key=os.environ.get("PREFECT_API_KEY"),
        )

    def run_url(self, flow_run: str) -> str:
        return f"{self.ui_url}/runs/flow-run/{flow_run}"


class Prefect:
    def __init__(self, server: PrefectServer, seconds: float = _START_SECONDS) -> None:
        import httpx  # which a command that hands its run to the warm worker does without

        self.server, headers = server, {}
        if server.password:
            headers["Authorization"] = (
                f"Basic {base64.b64encode(server.password.encode()).decode()}"
            )
        elif server.key:
            headers["Authorization"] = f"Bearer {server.key}"
        plain = server.api_url.startswith("http:")  # then no certificates need be loaded
        self._http = httpx.Client(
            base_url=server.api_url,
            headers=headers,
            timeout=seconds,
            verify=not plain,
            trust_env=not plain,
        )

    def call(self, method: str, path: str, body: object = None) -> Any:
        """The answer's JSON, or None if there is no such thing."""
        import httpx

        try:
            for pause in _PAUSES:
                response = self._http.request(method, path, json=body)
                if response.status_code == 403 and "CSRF" in response.text:
                    self._renew_csrf_token()
                elif response.status_code != 503:
                    break
                time.sleep(pause)
            if response.status_code == 404:
                return None
            return response.json() if response.raise_for_status().content else None
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            hint = "Set PREFECT_API_AUTH_STRING." if status == 401 else error.response.text[:300]
            raise CosiloError(f"Prefect answered {status} to {path}. {hint}") from None
        except (httpx.HTTPError, ValueError) as error:
            raise CosiloError(
                f"Cannot reach Prefect at {self.server.api_url}: {error}. Check PREFECT_API_URL "
                "if you have set it, and otherwise logs/prefect.log in cosilo's home folder."
            ) from None

    def _renew_csrf_token(self) -> None:
        client = secrets.token_hex(16)
        token = self._http.get("/csrf-token", params={"client": client}).raise_for_status().json()
        self._http.headers["Prefect-Csrf-Token"] = token["token"]
        self._http.headers["Prefect-Csrf-Client"] = client

    def flow_id(self) -> str:
        """Waits for a server that is still starting."""
        if (flow := self.call("POST", "/flows/", {"name": FLOW_NAME})) is None:
            raise CosiloError(f"{self.server.api_url} is no Prefect API; it should end in /api.")
        return str(flow["id"])

    def set_state(self, flow_run: str, type: str, message: str = "", force: bool = True) -> bool:
        state = {"type": type, "name": type.title(), "message": message or None}
        result = self.call(
            "POST", f"/flow_runs/{flow_run}/set_state", {"state": state, "force": force}
        )
        return bool(result and result["status"] == "ACCEPT")

    def state(self, flow_run: str) -> str | None:
        found = self.call("GET", f"/flow_runs/{flow_run}")
        return str(found["state_type"]) if found else None

    def close_run(self, flow_run: str, type: str, message: str) -> None:
        """Give a flow run the state that is true, and end any of its tasks that are still open.

        A pause is Prefect's own doing, and may have been ended there since.
        """
        if type != "PAUSED" and self.state(flow_run) not in (None, type):
            self.set_state(flow_run, type, message)
        if type == "COMPLETED":
            return
        type = "CANCELLED" if type == "PAUSED" else type
        query = self._tasks_of(flow_run, "PENDING", "RUNNING")
        while tasks := self.call("POST", "/task_runs/filter", query):
            for task in tasks:
                state = {"state": {"type": type, "name": type.title()}, "force": True}
                self.call("POST", f"/task_runs/{task['id']}/set_state", state)

    def _tasks_of(self, flow_run: str, *states: str) -> object:
        return {
            "task_runs": {"flow_run_id": {"any_": [flow_run]}, "state": {"type": {"any_": states}}}
        }

    def ended_tasks(self, flow_run: str) -> int:
        return int(self.call("POST", "/task_runs/count", self._tasks_of(flow_run, *ENDED)))

    def wait_for_tasks(self, flow_run: str, count: int) -> None:
        """The server records tasks in batches; wait while it is still catching up."""
        last, moved = -1, time.monotonic()
        while (recorded := self.ended_tasks(flow_run)) < count:
            if recorded != last:
                last, moved = recorded, time.monotonic()
            elif time.monotonic() - moved > 5:
                return
            time.sleep(0.1)
