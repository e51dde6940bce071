"""Several silos of a rehearsal in one process, each in a thread with its own keys and link."""

import os
import sys
import threading
import traceback
from pathlib import Path

from .. import messages as m
from ..agent import Agent
from ..config import SiloConfig
from .membership import Membership
from .serve import Server


def _quiet(text: str) -> None:
    """What a silo tells its operator may quote a cell, and this output is the coordinator's."""


def _serve(file: Path, folder: Path) -> None:
    try:
        config = SiloConfig.load(file)
        membership = Membership(config, folder / config.name)
        membership.join(m.Token.parse((folder / config.name / "token").read_text()))
        Server(Agent(config, _quiet, rehearsal=True), membership, _quiet).forever()
    except Exception:
        traceback.print_exc()
        os._exit(1)


def main(folder: str, *files: str) -> None:
    threads = [threading.Thread(target=_serve, args=(Path(file), Path(folder))) for file in files]
    for thread in threads:
        thread.start()
    for thread in threads:  # once the main thread has ended, no library can start a pool
        thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
