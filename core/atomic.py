"""Writing files so that a crash leaves the old or the new, readable by their owner alone."""

import os
import tempfile
from pathlib import Path

from .errors import CosiloError

# Puts a file's content on disk, without waiting for its times of change where that is possible.
sync = getattr(os, "fdatasync", os.fsync)


def private_folder(folder: Path) -> Path:
    if not folder.is_dir():
        private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def write_atomically(file: Path, *content: bytes | memoryview) -> None:
    descriptor, partial = tempfile.mkstemp(dir=private_folder(file.parent), prefix=".partial-")
    with os.fdopen(descriptor, "wb") as stream:
        stream.writelines(content)
        stream.flush()
        os.fsync(descriptor)
    Path(partial).replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def require_owner(folder: Path) -> None:
    """Files that root wrote here would be closed to the account that needs them."""
    if folder.exists() and (owner := folder.stat().st_uid) != os.geteuid():
        raise CosiloError(
            f"{folder} belongs to another account. Run this as that one: "
            f"sudo -u '#{owner}' cosilo ..."
        )
