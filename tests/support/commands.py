"""Typing a command in a process that has loaded cosilo already, which saves seconds each time.

As a script it takes commands on standard input, for a cosilo other than the tests' own.
"""

import io
import json
import os
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest.mock import patch

from cosilo.cli import main


def type_here(folder, env, words):
    """Gives the exit code, the output and the errors."""
    with (
        chdir(folder),
        patch.dict(os.environ, env, clear=True),
        patch("sys.argv", ["cosilo", *words]),
        patch("signal.signal"),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        try:
            code = main()
        except SystemExit as ending:
            code = ending.code
    if isinstance(code, str):
        return 1, out.getvalue(), f"{err.getvalue()}{code}\n"
    return code or 0, out.getvalue(), err.getvalue()


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(type_here(*json.loads(line))), flush=True)
