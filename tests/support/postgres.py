"""A real PostgreSQL server for one test."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


def _binaries():
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    return next((Path(initdb).parent for initdb in found if initdb), None)


@contextmanager
def postgres():
    """Yields `postgresql://user:password@127.0.0.1:port/db`, or skips without the server."""
    binaries = _binaries()
    if binaries is None:
        pytest.skip("PostgreSQL's server is not installed")
    owner = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
    password = secrets.token_hex(12)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="cosilo-postgres-", dir="/tmp") as folder:

        def run(program, *arguments):
            command = [binaries / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=owner, check=True, stdout=subprocess.DEVNULL)

        Path(folder, "password").write_text(password)
        if owner:
            for path in (folder, Path(folder, "password")):
                shutil.chown(path, owner)
        run("initdb", "-N", "-Ucosilo", "-Ascram-sha-256", "--pwfile=password", "-EUTF8")
        run("pg_ctl", "-l", "log", "-o", f"-F -h 127.0.0.1 -p {port} -k {folder}", "start")
        try:
            yield f"postgresql://cosilo:{password}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")
