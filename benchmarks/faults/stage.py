"""A federation whose processes are forked from one that has loaded cosilo, and so start at once.

They are the real hub, silos, warm worker, Prefect server and commands. This restarts them in the
place of `cosilo up` and systemd. The coordinator and each silo have a small disk of their own.
"""

import gc
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil
import uvloop
from faults.steps import lay_steps
from sites import patients, write_silo

from cosilo import cli
from cosilo.core.logs import LogStream, last_line
from cosilo.flows.hub import server
from cosilo.flows.hub.enrolment import Enrolment
from cosilo.flows.prefect import server as prefect
from cosilo.flows.prefect.api import Prefect
from cosilo.flows.state.home import Home
from cosilo.learning.method.kinds import method_class
from cosilo.services import servers, worker
from cosilo.services.processes import environment, listen
from cosilo.services.status import who_is_online
from cosilo.services.warm import Standby

SILOS = ("north", "south", "west")
_ROOMY = "size=1g"
_PRELOADED = ("cosilo.services.launch", "cosilo.services.rehearsal", "cosilo.silos.network.serve")
_PRELOADED += ("cosilo.studies", "scipy.special", "scipy.linalg")


class Fork:
    def __init__(self, log: Path, work: Callable[[], object]) -> None:
        self.log, self.work, self.code = log, work, None
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            os._exit(self._run())

    def _run(self) -> int:
        output = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        try:
            self.work()
        except SystemExit as ending:
            if isinstance(ending.code, str):
                print(ending.code)
            return int(bool(ending.code))
        except BaseException:
            traceback.print_exc()
            return 1
        finally:
            sys.stdout.flush()
        return 0

    def has_ended(self, flags: int = os.WNOHANG) -> bool:
        if self.code is None and (found := os.waitpid(self.pid, flags))[0]:
            self.code = os.waitstatus_to_exitcode(found[1])
        return self.code is not None

    def kill(self) -> None:
        if not self.has_ended():
            os.kill(self.pid, signal.SIGKILL)
            self.has_ended(0)

    def output(self) -> str:
        self.has_ended(0)
        return self.log.read_text()


def _type(*words: object) -> None:
    sys.argv = ["cosilo", *map(str, words)]
    cli.main()


def _mount(disk: Path, options: str) -> subprocess.CompletedProcess:
    command = ["mount", "--options-mode=ignore", "-t", "tmpfs", "-o", options, "disk", disk]
    return subprocess.run(command, capture_output=True)


def wait_until_stopped(pid: int) -> None:
    while psutil.Process(pid).status() != psutil.STATUS_STOPPED:
        time.sleep(0.002)


class Stage:
    def __init__(self, folder: Path) -> None:
        self.folder, self.traps, self._typed = folder, folder / "traps", 0
        self._full: Path | None = None
        self.home = home = Home(folder / "coordinator")
        self.disks = {"hub": home.path, "flow": home.path} | {n: folder / n for n in SILOS}
        for disk in {*self.disks.values()}:
            disk.mkdir()
            _mount(disk, _ROOMY).check_returncode()
        (self.traps / "sprung").mkdir(parents=True)
        os.environ.update(environment(), COSILO_HOME=str(home.path))
        for module in _PRELOADED:
            import_module(module)
        method_class("mlp")
        gc.freeze()
        self._up = home.lock(servers.UP_LOCK).acquire()
        self._port = listen("127.0.0.1", 0)
        Enrolment(home.hub).announce(*self._port.getsockname())
        self._api = servers.claim_port(home, "prefect", 0)
        self.parties = {"prefect": Fork(folder / "prefect.log", self._prefect)}
        self.parties["hub"] = Fork(folder / "hub.log", self._hub)
        self.parties["worker"] = Fork(folder / "worker.log", self._worker)
        for seed, name in enumerate(SILOS):  # Polars' threads would not survive a later fork
            Fork(folder / "tables.log", partial(self._write_silo, name, seed)).output()
            self.type("silo", "join", self.file(name), self.type("invite", name).split()[-1])
            self.parties[name] = Fork(folder / f"{name}.log", partial(self._silo, name))
        Prefect(servers.own_prefect(home, self._api.getsockname()[1]), 900).flow_id()
        while not Standby.file(home).exists() or who_is_online(home) != set(SILOS):
            assert not self.parties["worker"].has_ended(), last_line(home.path / "logs/run.log")
            time.sleep(0.1)

    def file(self, silo: str) -> Path:
        return self.folder / silo / f"{silo}.toml"

    def state(self, silo: str) -> Path:
        return self.folder / silo / ".cosilo" / silo

    def _write_silo(self, name: str, seed: int) -> None:
        write_silo(self.folder / name, name, patients(seed, 200))

    def _prefect(self) -> None:
        os.nice = lambda _: 0  # each resume waits for it, which on a busy machine would be long
        prefect.serve(self.home, self._api, "lasting")

    def _hub(self) -> None:
        lay_steps(self.traps, "hub", "hub")
        uvloop.run(server.serve(self.home.hub, self._port))

    def _silo(self, name: str) -> None:
        lay_steps(self.traps, "silo", name)
        _type("silo", "serve", self.file(name))

    def _worker(self) -> None:
        sys.stdout = sys.stderr = LogStream(self.home.folder("logs") / "run.log")
        lay_steps(self.traps, "flow", "flow")
        worker.serve(self.home, servers.own_prefect(self.home, self._api.getsockname()[1]))

    def start(self, *words: object) -> Fork:
        self._typed += 1
        return Fork(self.folder / f"command-{self._typed}.log", partial(_type, *words))

    def type(self, *words: object) -> str:
        output = (command := self.start(*words)).output()
        assert command.code == 0, output
        return output

    def restart_the_dead(self) -> None:
        for name, party in self.parties.items():
            if party.has_ended():
                self.parties[name] = Fork(party.log, party.work)

    def fill(self, party: str) -> None:
        """Shrinks its disk to what it holds, which another process may be adding to."""
        self._full = disk = self.disks[party]
        while _mount(disk, f"remount,size={shutil.disk_usage(disk).used}").returncode:
            pass

    def free(self) -> None:
        if self._full:
            _mount(self._full, f"remount,{_ROOMY}").check_returncode()
        self._full = None
