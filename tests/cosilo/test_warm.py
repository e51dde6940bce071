"""When a run may come from the warm worker."""

import os
import socket
from types import SimpleNamespace

import pytest

from cosilo.core import notices
from cosilo.core.errors import CosiloError
from cosilo.flows.state.home import Home
from cosilo.services import servers, warm, worker
from cosilo.services.launch import launch


@pytest.mark.parametrize(("path", "same"), [(".", False), (":/opt/x", False), ("/opt/x", True)])
def test_a_relative_pythonpath_names_other_code_in_another_folder(
    path, same, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", path)
    loaded = warm.setting()
    monkeypatch.chdir(tmp_path)
    assert (warm.setting() == loaded) == same


def test_a_worker_has_read_how_long_the_threads_of_pytorch_spin(monkeypatch):
    loaded = warm.setting()
    monkeypatch.setenv("GOMP_SPINCOUNT", "1")
    assert warm.setting() != loaded


def test_a_package_that_is_installed_later_ends_the_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("site.getsitepackages", lambda: [str(tmp_path)])
    os.utime(tmp_path, (0, 0))
    loaded = warm.setting()
    (tmp_path / "__editable__.risknet.pth").touch()  # which Python reads only as it starts
    assert warm.setting() != loaded
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(SystemExit):
        worker._next_errand(listener, "secret", loaded["installed"])


def test_a_forked_run_that_dies_before_it_begins_is_announced(tmp_path, monkeypatch):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(b"999999999\n")  # an id that no process has
    died, sent = warm.Forked(ours, tmp_path / "log"), []
    monkeypatch.setattr(died, "kill", ours.close)
    monkeypatch.setattr(warm.Forked, "ask", lambda *_: died)
    monkeypatch.setattr(servers, "is_up", lambda _: True)
    monkeypatch.setattr(notices, "recipients", lambda: True)
    monkeypatch.setattr(notices, "notify", lambda title, _: sent.append(title))
    study, file = SimpleNamespace(name="nightly"), tmp_path / "study.toml"
    with pytest.raises(CosiloError, match="process died"):
        launch(Home(tmp_path), lambda: study, None, print, study_file=file)
    assert sent == ["a run of nightly has ended: failed"]
