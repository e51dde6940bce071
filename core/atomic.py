"""Writing files so that a crash leaves the old or the new, readable by their owner alone."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import CosiloError

# Puts a file's content on disk, without waiting for its times of change where that is possible.
sync = getattr(os, "fdatasync", os.fsync)


def private_folder(folder: Path) -> Path:
    if not folder.is_dir():
        private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def private_opener(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


@contextmanager
def replacing(file: Path, spare: Path | None = None) -> Iterator[BinaryIO]:
    """What is written takes the file's place once the block has ended.

    A `spare` file is used up, since writing over its room is much faster than finding new room.
    """
    descriptor, partial = tempfile.mkstemp(dir=private_folder(file.parent), prefix=".partial-")
    try:
        os.close(descriptor)
        if spare and spare.exists():
            spare.replace(partial)
        with Path(partial).open("r+b") as stream:
            yield stream
            stream.truncate()
            os.fsync(stream.fileno())
        Path(partial).replace(file)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_atomically(file: Path, *content: bytes | memoryview) -> None:
    with replacing(file) as stream:
        stream.writelines(content)


def require_owner(folder: Path) -> None:
    """Files that root wrote here would be closed to the account that needs them."""
    if folder.exists() and (owner := folder.stat().st_uid) != os.geteuid():
        raise CosiloError(
            f"{folder} belongs to another account. Run this as that one: "
            f"sudo -u '#{owner}' cosilo ..."
        )
