"""A backup: a compressed tar file of plain files, the first of which says what it is."""

import io
import os
import shutil
import tarfile
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatch
from gzip import BadGzipFile, GzipFile
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import Field

from .atomic import private_folder, private_opener, replacing
from .errors import CosiloError
from .record import Record

_MANIFEST = "backup.json"
_COMMANDS = {"coordinator": "cosilo restore", "silo": "cosilo silo restore"}


class Manifest(Record):
    of: Literal["coordinator", "silo"]
    made: float = Field(default_factory=time.time)


def require_new(file: Path, outside: Path) -> None:
    if file.exists():
        raise CosiloError(f"{file} already exists. Choose a new name.")
    if file.resolve().is_relative_to(outside.resolve()):
        raise CosiloError(f"{file} would be lost together with {outside}. Choose another folder.")


def files_in(folder: Path, but: tuple[str, ...]) -> dict[str, Path]:
    """A folder's files by their paths in it, less those that match a pattern in `but`."""
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    named = {path.relative_to(folder).as_posix(): path for path in found}
    return {n: path for n, path in named.items() if not any(fnmatch(n, p) for p in but)}


def write_backup(file: Path, manifest: Manifest, files: Mapping[str, Path]) -> None:
    with replacing(file) as out, tarfile.open(None, "w:gz", out, compresslevel=6) as tar:
        about = tarfile.TarInfo(_MANIFEST)
        about.size = len(content := manifest.model_dump_json().encode())
        tar.addfile(about, io.BytesIO(content))
        for name, path in files.items():
            with suppress(FileNotFoundError), path.open("rb") as stream:  # it may be in use
                about, found = tarfile.TarInfo(name), os.fstat(stream.fileno())
                about.size, about.mtime, about.mode = found.st_size, found.st_mtime, 0o600
                tar.addfile(about, stream)


def read_backup(file: Path, of: str, into: Path) -> Manifest:
    """Unpacks it into a scratch folder, and checks that it is whole."""
    try:
        with GzipFile(file) as content, tarfile.open(None, "r|", content) as tar:
            for member in tar:
                name = PurePosixPath(member.name)
                if name.is_absolute() or ".." in name.parts or not member.isfile():
                    raise tarfile.TarError
                private_folder((path := into / name).parent)
                with open(path, "wb", opener=private_opener) as out:
                    shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), out)
                os.utime(path, (member.mtime, member.mtime))
            content.read()  # to its end, where the checksum is
        manifest = Manifest.read(into / _MANIFEST)
    except (tarfile.TarError, BadGzipFile, EOFError, zlib.error):
        manifest = None
    if manifest is None:
        raise CosiloError(f"{file} is damaged, or no backup of cosilo's. Nothing was restored.")
    if manifest.of != of:
        raise CosiloError(f"{file} is a {manifest.of}'s backup. Use `{_COMMANDS[manifest.of]}`.")
    (into / _MANIFEST).unlink()
    return manifest
