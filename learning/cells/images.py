"""A column of images: each cell's file is found and decoded once, before anything is trained."""

from concurrent.futures import ThreadPoolExecutor

import polars as pl

from ...core.images import BadImage, Folder, decoded
from .faults import Reading

_AT_ONCE = 256  # files that a thread is handed
_THREADS = 4


def _checked(cells: pl.Series, folder: Folder) -> pl.DataFrame:
    found: list[tuple[str | None, str | None]] = []
    for cell in cells:
        try:
            if address := cell and folder.located(cell):
                decoded(address)
            found.append((address, None))
        except BadImage as error:
            found.append((None, error.why))
    return pl.DataFrame(found, {"address": pl.String, "fault": pl.String}, orient="row")


def read_images(cells: pl.Series, folder: Folder) -> Reading:
    """Each cell's file address, with a fault where it cannot be decoded. No image is kept."""
    parts = [cells.slice(start, _AT_ONCE) for start in range(0, max(len(cells), 1), _AT_ONCE)]
    with ThreadPoolExecutor(_THREADS) as threads:
        addresses, faults = pl.concat(threads.map(_checked, parts, [folder] * len(parts)))
    kinds = faults.drop_nulls().unique(maintain_order=True)
    return Reading.of(addresses, {why: faults == why for why in kinds})
