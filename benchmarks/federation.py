"""A real hub and enrolled silos on loopback, for benchmarks that need a running federation."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from startup import COSILO, running, up


def command(*words):
    words = [str(word) for word in (COSILO, *words)]
    return subprocess.run(words, capture_output=True, text=True, check=False).stdout


@contextmanager
def enrolled(folder, files):
    """`cosilo up` with its home in `folder`, and a process for each silo's file."""
    os.environ["COSILO_HOME"] = str(folder / "home")
    with up(folder / "home"), ExitStack() as stack:
        for file in files:
            command("silo", "join", file, command("invite", file.stem).strip())
            stack.enter_context(running("silo", "serve", file, ready="onnected"))
        yield


def approve(study, name, files):
    command("check", study)  # which proposes it
    with ThreadPoolExecutor() as pool:
        for file in files:
            pool.submit(command, "silo", "approve", file, name, "--yes", "--accept-risk")
