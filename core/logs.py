"""Log files: each line with its time, and only the latest few megabytes."""

import io
import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from .atomic import private_folder, private_opener

MAX_BYTES = 5 << 20
_OLDER = 3  # files, kept as NAME.log.1 and so on


def stamped(text: str) -> str:
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    return "\n".join(f"{now} {line}" for line in text.splitlines())


def append(file: Path, text: str) -> None:
    """Several processes may share a log. One that cannot be written stops none of them."""
    with suppress(OSError):
        if file.exists() and file.stat().st_size > MAX_BYTES:
            names = [file, *(Path(f"{file}.{age}") for age in range(1, _OLDER + 1))]
            for age in reversed(range(_OLDER)):
                with suppress(FileNotFoundError):
                    names[age].replace(names[age + 1])
        private_folder(file.parent)
        with open(file, "a", errors="backslashreplace", opener=private_opener) as log:
            log.write(stamped(text) + "\n")


class LogStream(io.TextIOBase):
    """Stands in for standard output and error."""

    encoding = "utf-8"

    def __init__(self, file: Path) -> None:
        self._file, self._unfinished = file, ""

    def write(self, text: str) -> int:
        lines, _, self._unfinished = (self._unfinished + text).rpartition("\n")
        if lines:
            append(self._file, lines)
        return len(text)

    def fileno(self) -> int:
        return 2


def last_line(file: Path) -> str:
    with suppress(OSError), file.open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 4096))
        line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        time, _, words = line.partition(" ")
        with suppress(ValueError):
            line = words if datetime.fromisoformat(time) else line
        return line[:500]
    return ""
