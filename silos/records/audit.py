"""The audit log: each request, decision and release, as JSON lines chained by their hashes.

A second file names the last entry, so that cutting entries off the end shows too. Offsets count
from the very first entry, through any archives.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from ...core.atomic import private_folder, private_opener, replacing, sync, write_atomically
from ...core.errors import CosiloError

FORMAT = 1
ARCHIVED = "archived the log"  # the first entry of a log that continues an archive
_CUT = "found the log cut"
_START, _LOST = "0" * 64, "lost"
# Each is written only after an entry, so the log cannot be empty while one of them exists.
_LATER_RECORDS = ("hub.json", "ledger.json", "studies/*.proposal.json", "runs/*/run.json")
_ARCHIVED_MARK = json.dumps({"event": ARCHIVED})[1:-1].encode()
Entry = dict[str, Any]


def _hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def _line(event: str, facts: dict[str, object], previous: str) -> bytes:
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    entry = {"format": FORMAT, "time": time, "event": event, **facts, "previous": previous}
    return json.dumps(entry).encode() + b"\n"


def _entry(line: bytes) -> Entry | None:
    with suppress(ValueError, TypeError):
        if {"time", "event", "previous"} <= set(entry := json.loads(line)):
            return dict(entry)
    return None


def _lines(file: Path, position: int = 0) -> Iterator[bytes]:
    if file.exists():
        with file.open("rb") as log:
            log.seek(position)
            yield from (line for line in log if line.endswith(b"\n"))


def _entries(lines: Iterable[bytes]) -> Iterator[Entry]:
    """The lines' entries, and any carried over from an archive. Damaged lines are passed over."""
    for entry in filter(None, map(_entry, lines)):
        yield from entry["carried"] if entry["event"] == ARCHIVED else [entry]


class AuditLog:
    def __init__(self, home: Path) -> None:
        self.file, self._head = home / "audit.jsonl", home / "audit.head"

    def _read_head(self) -> tuple[int, str]:
        """Where the last known entry ends, and its hash."""
        text = self._head.read_text(errors="replace") if self._head.exists() else ""
        whole = re.fullmatch(r"(\d+) (\w{64})", text)
        return (int(whole[1]), whole[2]) if whole else (0, _START)

    def _archived_bytes(self) -> int:
        """The offset of this file's first line, which may be long and begins with it."""
        with suppress(FileNotFoundError, ValueError), self.file.open("rb") as log:
            if _ARCHIVED_MARK in (start := log.read(200)):
                return int(start.partition(b'"offset": ')[2].partition(b",")[0])
        return 0

    def _is_lost(self) -> bool:
        if self.file.exists() and self.file.stat().st_size:
            return False
        return any(next(self.file.parent.glob(pattern), None) for pattern in _LATER_RECORDS)

    @contextmanager
    def _at_end(self) -> Iterator[tuple[IO[bytes], int, str]]:
        """The log, to itself alone; the offset at which it goes on; and the last entry's hash."""
        with open(private_folder(self.file.parent) / "audit.lock", "w", opener=private_opener) as f:
            fcntl.flock(f, fcntl.LOCK_EX)
            (end, last), base, lost = self._read_head(), self._archived_bytes(), self._is_lost()
            with open(self.file, "r+b", opener=private_opener) as log:
                position, size = max(0, end - base), log.seek(0, os.SEEK_END)
                log.seek(max(0, size - 1))
                is_torn = log.read(1) not in (b"", b"\n")
                if lost or position > size or (is_torn and not end and self._head.exists()):
                    log.write(b"\n" * is_torn)
                    log.write(line := _line(_CUT, {}, last if end else _LOST))
                    position, last = log.tell(), _hash(line)
                log.seek(position)
                for line in log:  # what a crash left after the head was last written
                    if line.endswith(b"\n"):
                        position, last = position + len(line), _hash(line)
                log.truncate(log.seek(position))
                yield log, base + position, last

    def _write_head(self, end: int, last: str) -> int:
        with open(self._head, "r+", opener=private_opener) as head:
            head.write(f"{end:020} {last}")
        return end

    def append(self, event: str, *, binding: bool = True, **facts: object) -> int:
        """Gives the offset of the next entry. A binding one is on disk, with all before it."""
        with self._at_end() as (log, end, last):
            log.write(line := _line(event, facts, last))
            log.flush()
            if binding:
                sync(log.fileno())
            return self._write_head(end + len(line), _hash(line))

    def archive(self, file: Path, needed: Callable[[Entry], bool]) -> None:
        """Move all entries to `file`. Those that are still `needed` stay here too."""
        with self._at_end() as (log, end, last):
            log.seek(0)
            with replacing(file) as copy:
                shutil.copyfileobj(log, copy)
            carried = [e for e in _entries(_lines(self.file)) if e["event"] == _CUT or needed(e)]
            line = _line(ARCHIVED, {"offset": end, "file": file.name, "carried": carried}, last)
            write_atomically(self.file, line)
            self._write_head(end + len(line), _hash(line))

    def since(self, offset: int) -> Iterator[Entry]:
        return _entries(_lines(self.file, max(0, offset - self._archived_bytes())))

    def find(self, event: str) -> Iterator[Entry]:
        mark = json.dumps({"event": event})[1:-1].encode()
        entries = _entries(line for line in _lines(self.file) if mark in line)
        return (entry for entry in entries if entry["event"] == event)

    def has_a_cut(self) -> bool:
        return any(self.find(_CUT))

    def end(self) -> int:
        """The offset of the next entry."""
        with self._at_end() as (log, end, last):
            log.flush()
            return self._write_head(end, last)

    def was_cut_since(self, time: float) -> bool:
        self.end()  # which notes a cut that nobody has met yet
        return any(datetime.fromisoformat(e["time"]).timestamp() >= time for e in self.find(_CUT))

    def verified(self, archives: Sequence[Path] = ()) -> Iterator[Entry]:
        """Every entry that can be read. Then it raises if any does not follow from the last.

        `archives` are the latest ones, the oldest first.
        """
        (_, head), faults = self._read_head(), []
        last, head_seen = _START, head == _START
        for file in (*archives, self.file):
            for number, line in enumerate(_lines(file), 1):
                entry = _entry(line)
                if entry and entry["event"] == ARCHIVED and last == _START:
                    last = entry["previous"]
                    head_seen |= last == head
                if entry is None or entry["previous"] != last:
                    faults.append(f"was changed or cut at or just before line {number} of {file}")
                last = _hash(line)
                head_seen |= last == head
                yield from filter(None, [entry])
        if self._is_lost():
            faults.append(f"{self.file} is missing or empty, though the silo has other records")
        elif not head_seen:
            faults.append(f"{self.file} was changed or cut off at its end")
        if faults:
            raise CosiloError(
                f"The audit log {faults[0]}. Compare it with a backup. Once that is settled, "
                "`cosilo silo archive` puts it aside and starts a sound one."
            )
