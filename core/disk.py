"""Telling a full or read-only disk from other failures."""

import errno
import os
import tempfile
from pathlib import Path

_FULL = "is full. Free some space"
_FAULTS = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: "is full, under this account's quota. Free some space",
    errno.EROFS: "is read-only. Mount it for writing",
}
_PROBE_BYTES = 1 << 18


def disk_fault(error: BaseException | None) -> str | None:
    """What completes "The disk ...", if that is what caused the error."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _FAULTS:
            return _FAULTS[error.errno]
        if "database or disk is full" in str(error):  # SQLite's words
            return _FULL
        error = error.__cause__ or error.__context__
    return None


def cannot_write(folder: Path) -> str | None:
    """Why nothing can be stored in a folder, found by trying."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            for _ in range(2):  # a write that fills the disk is only cut short
                file.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        if fault := disk_fault(error):
            return f"The disk of {folder} {fault}."
        return f"Cannot write in {folder}: {error.strerror}. Check its owner and permissions."
    return None


def in_words(error: BaseException) -> str:
    file = getattr(error, "filename", None)
    if fault := disk_fault(error):
        return f"The disk{f' of {file}' if file else ''} {fault}."
    cause = getattr(error, "strerror", None) or error
    return f"{f'{file}: ' if file else ''}{cause}. Check the path, and its permissions."
