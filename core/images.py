"""Finding and decoding image files: PNG, JPEG, DICOM and NIfTI, known by their contents."""

import base64
import gzip
import io
import math
import os
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from .arrays import Array
from .errors import DataError

MAX_BYTES = 1 << 29
MAX_VALUES = 1 << 27  # pixels times channels: 512 slices of 512 by 512
_INLINE = "base64:"  # no real path begins so

# Each completes "Column 'x' has", and names no file.
OUTSIDE = (
    "a path that leads outside the folder of its files, perhaps by a link. Move the file there, "
    "or correct the path."
)
ABSENT = "a path at which there is no file that can be read. Correct it, or the folder of files."
TOO_LARGE = (
    f"an image of over {MAX_BYTES >> 20} MiB or {MAX_VALUES:,} values. Crop or downsample it."
)
UNREADABLE = (
    "a file that is damaged, or is not a PNG, JPEG, DICOM or NIfTI image that the installed "
    "libraries can decode. Replace it, or remove its row."
)
NO_LIBRARY = "a DICOM or NIfTI file, and no library for it. Install cosilo's `image` extra."
NO_FOLDER = (
    "paths of files, and no folder is allowed for them. At a silo, set `files` in its table. To a "
    "served model, send the files' contents, or set COSILO_FILES."
)


class BadImage(DataError):
    def __init__(self, why: str, detail: str = "") -> None:
        super().__init__(f"A column of images has {why}", detail)
        self.why = why


@dataclass(frozen=True)
class Folder:
    """Where the files that cells name may be."""

    path: Path | None = None
    confined: bool = True  # false where the user who runs the command wrote the cells
    inline: bool = False  # a cell may be a file's contents, in base64

    @classmethod
    def of_environment(cls) -> "Folder":
        named = os.environ.get("COSILO_FILES")
        return cls(Path(named).resolve() if named else None)

    def located(self, cell: str) -> str:
        """The address of the cell's image, as `decoded` takes it."""
        if self.inline:
            with suppress(ValueError):
                if _format(base64.b64decode(cell, validate=True)):
                    return _INLINE + cell
        if self.path is None:
            raise BadImage(NO_FOLDER)
        try:
            real = Path(os.path.realpath(self.path / cell.replace("\\", "/")))  # as from Windows
        except (OSError, ValueError):
            raise BadImage(ABSENT) from None
        if self.confined and not real.is_relative_to(self.path):
            raise BadImage(OUTSIDE)
        return str(real)


def blank_picture(side: int = 64) -> str:
    """A grey PNG file in base64, as an example of a cell."""
    from PIL import Image

    Image.new("L", (side, side), 128).save(content := io.BytesIO(), "PNG")
    return base64.b64encode(content.getvalue()).decode()


def _format(start: bytes) -> str | None:
    if start[128:132] == b"DICM":
        return "dicom"
    if start.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        return "picture"
    if start.startswith(b"\x1f\x8b") or b"n+" in (start[344:346], start[4:6]):
        return "nifti"
    return None


def _within_limit(*shape: int) -> None:
    if math.prod(shape) > MAX_VALUES:
        raise BadImage(TOO_LARGE)


def _picture(stream: IO[bytes], labels: bool) -> Array:
    from PIL import Image, ImageOps

    try:
        picture: Any = Image.open(stream, formats=("PNG", "JPEG"))
    except Image.DecompressionBombError:
        raise BadImage(TOO_LARGE) from None
    _within_limit(*picture.size, len(picture.getbands()))
    if "exif" in picture.info:
        picture = ImageOps.exif_transpose(picture)
    if picture.mode not in ("L", "RGB", "I;16", *["P", "1"] * labels):
        picture = picture.convert("L" if picture.mode in ("1", "LA") else "RGB")
    values = np.asarray(picture)
    return values[None] if values.ndim == 2 else values.transpose(2, 0, 1)


def _check_deflated(stream: IO[bytes]) -> None:
    """pydicom inflates such a file whole, before its size can be asked."""
    from pydicom import filereader, uid

    filereader.read_preamble(stream, False)
    meta = filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not inflater.eof and (piece := stream.read(1 << 14)):
            if (size := size + len(inflater.decompress(piece))) > MAX_BYTES:
                raise BadImage(TOO_LARGE)
    stream.seek(0)


def _dicom(stream: IO[bytes], labels: bool) -> Array:
    import pydicom

    _check_deflated(stream)
    scan = pydicom.dcmread(stream)
    channels = int(scan.SamplesPerPixel)
    _within_limit(scan.Rows, scan.Columns, channels, int(scan.get("NumberOfFrames") or 1))
    values = pydicom.pixels.apply_modality_lut(scan.pixel_array, scan)
    if channels > 1:
        return np.asarray(np.moveaxis(values, -1, 0))
    values = np.asarray(values, np.float32)
    if scan.PhotometricInterpretation == "MONOCHROME1" and not labels:  # its least value is white
        values = values.max() + values.min() - values
    return np.asarray(values[None])


def _nifti(stream: Any, labels: bool) -> Array:
    import nibabel

    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=stream)
    kind = nibabel.Nifti2Image if stream.read(6)[4:] == b"n+" else nibabel.Nifti1Image
    stream.seek(0)
    scan = kind.from_stream(stream)
    _within_limit(*scan.shape)
    # Scanners store the axes in any order and direction, so silos would differ.
    scan = nibabel.as_closest_canonical(scan) if scan.ndim > 2 else scan
    values = np.asarray(scan.dataobj, np.float32).T
    return np.asarray(values.reshape(-1, *values.shape[-3:]))


def _opened(address: str) -> Any:
    if address.startswith(_INLINE):
        return io.BufferedReader(io.BytesIO(base64.b64decode(address.removeprefix(_INLINE))))
    if os.path.realpath(address) != address:  # it has become a link since it was located
        raise BadImage(OUTSIDE, address)
    file = Path(address)
    if not file.is_file():
        raise BadImage(ABSENT, address)
    if file.stat().st_size > MAX_BYTES:
        raise BadImage(TOO_LARGE, address)
    return file.open("rb")


def decoded(address: str, labels: bool = False) -> Array:
    """Channels, any slices, rows and columns. Integers are a picture's; floats are measurements.

    With `labels`, the values are those of a mask, and no palette is applied.
    """
    readers = {"picture": _picture, "dicom": _dicom, "nifti": _nifti}
    try:
        with _opened(address) as stream:
            values = readers[_format(stream.peek(352)) or "picture"](stream, labels)
    except BadImage:
        raise
    except ImportError:
        raise BadImage(NO_LIBRARY) from None
    except Exception as error:  # each library has errors of its own for a damaged file
        why = ABSENT if isinstance(error, PermissionError) else UNREADABLE
        raise BadImage(why, f"{address[:300]}: {error}") from None
    if not values.size:
        raise BadImage(UNREADABLE, address[:300])
    return np.nan_to_num(values, posinf=0, neginf=0) if values.dtype.kind == "f" else values
