"""A real coordinator and real silos, driven through the command line."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from subprocess import PIPE
from urllib.parse import quote

import commands
import httpx
import psutil
from sites import patients, write_silo

from cosilo.flows.state.home import Home
from cosilo.services.status import who_is_online


def wait_for(condition, seconds=180, pause=0.1):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {condition}"
        time.sleep(pause)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _checked(code, out, err, fails):
    assert "Traceback" not in err, err
    assert (code != 0) == fails, out + err
    return out + err if fails else out


class Shell:
    """A folder to type commands in, with a home of its own."""

    def __init__(self, folder, home="home"):
        self.folder, self.home = folder, folder / home
        self.env = os.environ | {"COSILO_HOME": str(self.home)}
        self.started, self._typists = [], {}

    def start(self, *words, **streams):
        streams = {"stdout": PIPE, "stderr": PIPE} | streams
        command = [sys.executable, "-P", "-m", "cosilo", *map(str, words)]
        process = subprocess.Popen(command, cwd=self.folder, env=self.env, text=True, **streams)
        self.started.append(process)
        return process

    def finish(self, process, fails=False):
        out, err = process.communicate(timeout=600)
        return _checked(process.returncode, out, err, fails)

    def typed(self, *words):
        """A command's exit code, output and errors. `start` gives one a process of its own."""
        command = str(self.folder), self.env, [*map(str, words)]
        if (path := self.env.get("PYTHONPATH")) == os.environ.get("PYTHONPATH"):
            return commands.type_here(*command)
        if path not in self._typists:
            script, pipes = (
                [sys.executable, "-P", commands.__file__],
                {"stdin": PIPE, "stdout": PIPE},
            )
            self._typists[path] = subprocess.Popen(script, env=self.env, text=True, **pipes)
            self.started.append(self._typists[path])
        print(json.dumps(command), file=self._typists[path].stdin, flush=True)
        return json.loads(self._typists[path].stdout.readline())

    def __call__(self, *words, fails=False):
        return _checked(*self.typed(*words), fails)

    def json(self, *words):
        return json.loads(self(*words, "--json"))

    def write(self, name, text):
        (self.folder / name).write_text(text)
        return name

    def runs(self, study):
        records = []
        for file in self.home.glob("runs/*/run.json"):
            with suppress(FileNotFoundError):  # it was pruned
                records.append(json.loads(file.read_text()))
        return sorted((r for r in records if r["name"] == study), key=lambda r: r["started"])

    def mlflow(self):
        from mlflow import MlflowClient

        uri = f"sqlite:///{quote(str(self.home))}/mlflow.db"
        return MlflowClient(uri, uri)

    def close(self):
        for process in self.started:
            process.kill()
            process.communicate()


def child_of(process, module):
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children():
            if module in child.cmdline() and child.status() != psutil.STATUS_ZOMBIE:
                return child
    return None


class Proxy:
    """An HTTP proxy to one port on loopback, whose connections can be cut."""

    def __init__(self, port):
        self._port, self._open, self.tunnels = port, [], 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            near = self._listener.accept()[0]
            with suppress(OSError):
                if near.recv(4096).startswith(b"CONNECT 127.0.0.1:%d " % self._port):
                    far = socket.create_connection(("127.0.0.1", self._port))
                    near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                    self._open += [near, far]
                    self.tunnels += 1
                    for ends in ((near, far), (far, near)):
                        ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                sink.sendall(chunk)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        while self._open:
            with suppress(OSError):
                self._open.pop().shutdown(socket.SHUT_RDWR)


class Federation(Shell):
    """`cosilo up`, and three silos that have joined.

    The first sends any notices, and the last dials through a proxy.
    """

    NAMES = ("north", "south", "west")
    OPTIONS = ()  # of `cosilo up`

    def __init__(self, folder, env=(), consent=("--accept-risk",), home="home", notify=None):
        super().__init__(folder, home)
        self.env |= env
        self.consent, self._notify = consent, notify
        self.monitor = notify and f"127.0.0.1:{free_port()}"
        self._http = httpx.Client(trust_env=False, verify=False, timeout=60)
        self.port, self.silos = free_port(), {}
        self.proxy = Proxy(self.port)
        with ExitStack() as unless_it_starts:
            unless_it_starts.callback(self.close)
            self.start_up()
            wait_for((self.home / "hub" / "control.json").exists)
            for i, name in enumerate(self.NAMES):
                self.add_silo(name, patients(i, 400))
            self.wait_until_up()
            self.wait_for_silos()
            unless_it_starts.pop_all()

    def start_up(self):
        ports = "--port", self.port, "--prefect-port", 0, "--mlflow-port", 0, *self.OPTIONS
        ports += ("--monitor", self.monitor) if self.monitor else ()
        with (self.folder / "up.log").open("w") as log:
            self.up = self.start("up", *ports, stdout=log, stderr=log)

    def wait_until_up(self):
        def ready():
            assert self.up.poll() is None, (self.folder / "up.log").read_text()
            return "Ready." in (self.folder / "up.log").read_text()

        wait_for(ready, 600)

    def wait_for_silos(self):
        wait_for(lambda: who_is_online(Home(self.home)) == set(self.silos))

    def file(self, name):
        return self.folder / name / f"{name}.toml"

    def add_silo(self, name, frame):
        write_silo(self.folder / name, name, frame)
        self("silo", "join", self.file(name), self("invite", name).strip())
        self.serve(name)

    def serve(self, name):
        env = self.env
        if name == self.NAMES[-1]:
            self.env = env | {"https_proxy": self.proxy.url, "no_proxy": ""}
        if name == self.NAMES[0] and self._notify:
            self.env = env | {"COSILO_NOTIFY": self._notify}
        with (self.folder / f"{name}.log").open("a") as log:
            self.silos[name] = self.start("silo", "serve", self.file(name), stdout=log, stderr=log)
        self.env = env

    def propose(self, text):
        """Write a study, and have it approved."""
        name = text.split('"')[1]
        file = self.write(f"{name}.toml", text)
        for silo in json.loads(self.typed("check", file, "--json")[1])["silos"]:
            self("silo", "approve", self.file(silo), name, "--yes", *self.consent)
        return file

    def prefect(self, path, body=None, password=True, method="POST"):
        port = json.loads((self.home / "ports.json").read_text())["prefect"]
        login = tuple((self.home / "prefect" / "password").read_text().split(":"))
        url, auth = f"http://127.0.0.1:{port}/api{path}", login if password else None
        return self._http.request(method, url, json=body or {}, auth=auth)

    def flow_runs(self, study):
        query = {"flow_runs": {"tags": {"all_": [study]}}, "sort": "EXPECTED_START_TIME_ASC"}
        return self.prefect("/flow_runs/filter", query).json()

    def state_of(self, flow_run):
        query = {"flow_runs": {"id": {"any_": [flow_run]}}}
        return self.prefect("/flow_runs/filter", query).json()[0]["state_type"]

    def tasks_of(self, flow_run):
        found = self.prefect("/task_runs/filter", {"flow_runs": {"id": {"any_": [flow_run]}}})
        return {task["name"]: task["state_type"] for task in found.json()}

    def log_of(self, flow_run):
        found = self.prefect("/logs/filter", {"logs": {"flow_run_id": {"any_": [flow_run]}}})
        return "\n".join(line["message"] for line in found.json())

    def rounds_of(self, study):
        """How many the latest run has made."""
        files = (self.home / "runs" / run["id"] / "events.jsonl" for run in self.runs(study)[-1:])
        return sum(file.read_text().count('"title":"round') for file in files if file.exists())

    def verdicts(self, study, count=1):
        """How that run ended, once it has: for `status`, Prefect and MLflow."""
        run = wait_for(lambda: [r for r in self.runs(study)[count - 1 :][:1] if r["closed"]])[0]
        in_mlflow = self.mlflow().get_run(run["id"]).info.status
        return run["status"], self.state_of(run["flow_run"]), in_mlflow

    def start_in_prefect(self, name):
        body = {"state": {"type": "SCHEDULED"}}
        return self.prefect(f"{self.deployment(name)}/create_flow_run", body).json()["id"]

    def deployment(self, name):
        (found,) = self.prefect(
            "/deployments/filter", {"deployments": {"name": {"any_": [name]}}}
        ).json()
        return f"/deployments/{found['id']}"
