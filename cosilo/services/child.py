"""Runs a module as a child that cannot outlive its parent: `-m cosilo.services.child MODULE ARGS`.

The parent holds the other end of standard input. A byte there asks for a clean stop, and the
pipe's closing, however the parent ended, ends the child at once.
"""

import gc
import os
import runpy
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from ..core.logs import LogStream


def follow_parent() -> None:
    def follow() -> None:
        with suppress(OSError):
            while os.read(0, 1):
                os.kill(os.getpid(), signal.SIGINT)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit it ignored
    follow_parent()
    sys.stdout = sys.stderr = LogStream(Path(os.environ.pop("COSILO_LOG")))
    # Loading Prefect or MLflow makes millions of objects, and the default would rescan them often.
    gc.set_threshold(50_000, 20, 20)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
