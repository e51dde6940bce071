"""A folder of images as a table: `image` is a file's path, and `label` its first subfolder."""

import os
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from .request import Raw, TableRequest

_IMAGES = (".png", ".jpg", ".jpeg", ".dcm", ".nii", ".nii.gz")
_SIDECARS = (".csv", ".db", ".ini", ".json", ".md", ".toml", ".txt", ".xml")


def _files(folder: Path, within: str = "") -> Iterator[str]:
    """Links and unknown formats are listed too, so that they are named and not passed over."""
    for entry in os.scandir(folder / within):
        if entry.name.startswith(".") or entry.name.lower().endswith(_SIDECARS):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _files(folder, f"{within}{entry.name}/")
        else:
            yield within + entry.name


def holds_images(folder: Path) -> bool:
    return any(name.lower().endswith(_IMAGES) for name in _files(folder))


def read_class_folders(folder: Path, request: TableRequest) -> Raw:
    paths = pl.Series(sorted(os.fsencode(name).decode(errors="replace") for name in _files(folder)))
    table = {"image": paths, "label": paths.str.extract("^([^/]+)/")}
    if request.to_predict and len(request.names) == 1:  # whatever the model calls its images
        table = dict.fromkeys(request.names, paths)
    cells, selected = [*table.values()], request.select([*table], str(folder))
    columns = {name: cells[position] for name, position in selected.items()}
    return Raw([*table], columns, len(paths), lambda row: str(folder), files=folder.resolve())
