"""When a run may come from the warm worker."""

import os
import socket

import pytest

from cosilo.services import warm, worker


@pytest.mark.parametrize(("path", "same"), [(".", False), (":/opt/x", False), ("/opt/x", True)])
def test_a_relative_pythonpath_names_other_code_in_another_folder(
    path, same, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", path)
    loaded = warm.setting()
    monkeypatch.chdir(tmp_path)
    assert (warm.setting() == loaded) == same


def test_a_package_that_is_installed_later_ends_the_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("site.getsitepackages", lambda: [str(tmp_path)])
    os.utime(tmp_path, (0, 0))
    loaded = warm.setting()
    (tmp_path / "__editable__.risknet.pth").touch()  # which Python reads only as it starts
    assert warm.setting() != loaded
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(SystemExit):
        worker._next_errand(listener, "secret", loaded["installed"])
