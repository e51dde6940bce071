"""Building a study's methods in a process whose time and memory are limited.

Before any silo has approved it, a short study can ask for a thousand fits of a wide model.
"""

import resource
import sys
import tempfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ...core.errors import CosiloError
from ...flows.state.home import Home
from ...learning.method.study import Study
from ...studies import checked
from ..processes import Child

MAX_CPU_SECONDS, MAX_GIB = 30, 8
_PASSED = "passed"


@lru_cache(maxsize=16)
def dry_run(home: Home, study: str) -> None:
    """Raises what `cosilo run` would as it read the study, which is JSON."""
    with tempfile.TemporaryDirectory(dir=home.folder("orders")) as folder:
        (file := Path(folder, "study")).write_text(study)
        (verdict := Path(folder, "verdict")).touch()
        log = home.folder("logs") / "gateway.log"
        with Child(__name__, file, verdict, MAX_CPU_SECONDS, log=log) as child:
            child.process.wait()
        if (found := verdict.read_text()) != _PASSED:
            raise CosiloError(
                found
                or f"The coordinator could not plan the study within {MAX_CPU_SECONDS} seconds and "
                f"{MAX_GIB} GiB. Use fewer features, folds or settings to search, or ask them to "
                "read logs/gateway.log."
            )


def _main(file: Path, verdict: Path, seconds: int) -> None:
    for kind, most in ((resource.RLIMIT_CPU, seconds), (resource.RLIMIT_DATA, MAX_GIB << 30)):
        with suppress(ValueError):  # a lower limit is already in force
            resource.setrlimit(kind, (most, most))
    try:
        checked(Study.model_validate_json(file.read_bytes()), "The study")
        verdict.write_text(_PASSED)
    except CosiloError as error:
        verdict.write_text(str(error))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
