"""The audit log: each request, decision and release, as JSON lines chained by their hashes.

A second file names the last entry, so that cutting entries off the end shows too.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ...core.atomic import private_folder, sync
from ...core.errors import CosiloError

FORMAT = 1
_START = "0" * 64
Entry = dict[str, Any]


def _hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


class AuditLog:
    def __init__(self, home: Path) -> None:
        self.file, self._head = home / "audit.jsonl", home / "audit.head"

    def _read_head(self) -> tuple[int, str]:
        """Where the last known entry ends, and its hash."""
        text = self._head.read_text() if self._head.exists() else ""
        end, _, last = text.partition(" ")
        return (int(end), last) if end.isdigit() else (0, _START)

    def append(self, event: str, *, binding: bool = True, **facts: object) -> int:
        """Gives the offset of the next entry. A binding one is on disk, with all before it."""
        private_folder(self.file.parent)
        with open(self.file, "r+b", opener=_private) as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            end, last = self._read_head()
            end = log.seek(min(end, log.seek(0, os.SEEK_END)))
            for line in log:  # what a crash left after the head was last written
                if line.endswith(b"\n"):
                    end, last = end + len(line), _hash(line)
            time = datetime.now(UTC).isoformat(timespec="milliseconds")
            entry = {"format": FORMAT, "time": time, "event": event, **facts, "previous": last}
            line = json.dumps(entry).encode() + b"\n"
            log.seek(end)
            log.write(line)
            log.truncate()
            log.flush()
            if binding:
                sync(log.fileno())
            with open(self._head, "r+", opener=_private) as head:
                head.write(f"{end + len(line):020} {_hash(line)}")
        return end + len(line)

    def _lines(self, offset: int = 0) -> Iterator[bytes]:
        if self.file.exists():
            with self.file.open("rb") as log:
                log.seek(offset)
                yield from (line for line in log if line.endswith(b"\n"))

    def since(self, offset: int) -> Iterator[Entry]:
        return (json.loads(line) for line in self._lines(offset))

    def find(self, event: str) -> Iterator[Entry]:
        mark = json.dumps({"event": event})[1:-1].encode()
        entries = (json.loads(line) for line in self._lines() if mark in line)
        return (entry for entry in entries if entry["event"] == event)

    def verified(self) -> Iterator[Entry]:
        """Every entry; raises at the first that does not follow from the one before it."""
        _, head = self._read_head()
        last, head_seen = _START, head == _START
        for number, line in enumerate(self._lines(), 1):
            try:
                entry: Entry = json.loads(line)
                follows = entry["previous"] == last
            except (ValueError, KeyError, TypeError):
                follows = False
            if not follows:
                raise CosiloError(
                    f"The audit log was changed at or just before line {number} of {self.file}. "
                    "Compare it with a backup."
                )
            last = _hash(line)
            head_seen |= last == head
            yield entry
        if not head_seen:
            raise CosiloError(
                f"The end of the audit log {self.file} was changed or cut off. "
                "Compare it with a backup."
            )
