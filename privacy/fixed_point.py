"""Named arrays as words of a ring, and back, with no clipping and no wrap-around.

float64 values have 160 bits on each side of the point. float32 values take one short word each,
on a scale set by the masked sum of the silos' largest magnitudes. Each of K silos stays within
1/K of the signed range. One whose values do not fit sends random words and a masked flag.
"""

import math
import os
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Arrays
from ..core.errors import NOT_FINITE, CosiloError
from .ring import BLOCK_BYTES, CONTROL_WORDS, LIMBS, Layout, Words, carry

MAGNITUDES = "__magnitudes__"
MAX_EXPONENT = 120  # 2^120 and its inverse are both normal float32 values
_LIMB_WEIGHTS = 2.0 ** (32 * (np.arange(LIMBS) - LIMBS // 2))
_RANGE: dict[str, int] = {
    "float64": 2 ** (16 * LIMBS - 1),
    "int64": 2**63,
    "int32": 2**31,
    "float32": 2**31,
    "int16": 2**15,
    "int8": 2**7,
}
_GREATEST = float(np.finfo(np.float32).max)
_CHECK, _OVERFLOW, _NOT_FINITE = range(CONTROL_WORDS)


class UselessTotal(CosiloError):
    """The masks did not cancel, or a silo voided the sum."""


class Overflow(UselessTotal):
    """A silo's float32 values did not fit the scale."""


def _magnitude(array: NDArray[Any]) -> float:
    if array.nbytes > 4 * BLOCK_BYTES:  # so that each block is fetched once for both ends
        blocks = np.array_split(array.reshape(-1), array.nbytes // (2 * BLOCK_BYTES))
        return float(np.max([_magnitude(block) for block in blocks]))
    return float(np.maximum(float(array.max(initial=0)), -float(array.min(initial=0))))


def _share(dtype: str, silos: int) -> float:
    """The largest magnitude that one silo may add, so that the total cannot wrap around."""
    if dtype in ("int16", "int8"):
        return (_RANGE[dtype] - 1) // silos
    # The margin covers rounding, of the values and of this comparison.
    return _RANGE[dtype] / silos * (1 - 2**-20) - 1


def magnitudes(arrays: Arrays) -> Arrays:
    """What to sum before or beside float32 arrays, if there are any."""
    found = [_magnitude(arrays[name]) for name in sorted(arrays) if arrays[name].dtype == "float32"]
    return {MAGNITUDES: np.array(found)} if found else {}


def exponents_for(total: Arrays, silos: int) -> list[int]:
    """The finest powers of two on which every silo fits, from the total of `magnitudes`."""
    room = _share("float32", silos) * (1 - 2**-20)
    return [
        min(MAX_EXPONENT, math.floor(math.log2(room / bound))) if bound > 0 else MAX_EXPONENT
        for bound in total[MAGNITUDES]
    ]


def _spare_bits(silos: int) -> int:
    # Rounding costs the mean at most K^2 / 2^31 of the largest update, twice that for each bit
    # given up. What is promised is 1e-6, or 1e-5 above 20 silos, less float32's own rounding.
    allowed = 0.8e-6 if silos <= 20 else 0.98e-5
    return max(0, math.floor(math.log2(allowed * 2**31 / silos**2)))


def with_headroom(exponents: list[int], silos: int) -> list[int]:
    """Scales for the next sum, whose values may be somewhat larger or smaller than these."""
    return [exponent - _spare_bits(silos) // 2 for exponent in exponents]


def fine_enough(used: list[int], finest: list[int], silos: int) -> bool:
    return all(best - got <= _spare_bits(silos) for got, best in zip(used, finest, strict=True))


def _places(words: Words, exponents: list[int]) -> Iterator[tuple[str, NDArray[Any], float]]:
    """Each array's name, its own words, and the factor that they were scaled by."""
    if len(exponents) != sum(dtype == "float32" for _, dtype, _ in words.layout):
        raise CosiloError("The scales do not match the contribution.")
    scales = iter(exponents)
    whole = (part.view(part.dtype.str.replace("u", "i")) for part in (words.short, *words.narrow))
    parts: list[NDArray[Any]] = [words.wide, words.long.view("<i8"), *whole]
    used = [0, CONTROL_WORDS, 0, 0, 0]
    for name, dtype, shape in words.layout:
        part = {"float64": 0, "int64": 1, "int16": 3, "int8": 4}.get(dtype, 2)
        start, used[part] = used[part], used[part] + math.prod(shape)
        scale = 2.0 ** next(scales) if dtype == "float32" else 1.0
        yield name, parts[part][..., start : used[part]], scale


def _layout(arrays: Arrays) -> Layout:
    layout: Any = tuple((name, a.dtype.name, a.shape) for name, a in sorted(arrays.items()))
    for name, dtype, _ in layout:
        if dtype not in _RANGE:
            raise CosiloError(f"The contribution {name!r} is {dtype}. Use {', '.join(_RANGE)}.")
    return cast(Layout, layout)


def checked_layout(arrays: Arrays, silos: int) -> Layout:
    """The arrays' layout. It is an error if `encode` could take them on no scale."""
    for name, dtype, _ in (layout := _layout(arrays)):
        if not _magnitude(arrays[name]) <= (
            _GREATEST if dtype == "float32" else _share(dtype, silos)
        ):
            raise CosiloError(NOT_FINITE)
    return layout


def encode(arrays: Arrays, silos: int, exponents: list[int]) -> Words:
    words = Words(layout := _layout(arrays))
    wide = []
    for name, place, scale in _places(words, exponents):
        values = arrays[name].reshape(-1)
        largest = _magnitude(values) * scale
        if not largest <= _share(values.dtype.name, silos):
            too_fine = values.dtype == "float32" and math.isfinite(largest)
            return _void(layout, _OVERFLOW if too_fine else _NOT_FINITE)
        if values.dtype == "float64":
            wide.append(values)
        elif values.dtype == "float32":
            for start in range(0, len(values), BLOCK_BYTES // 4):
                block = slice(start, start + BLOCK_BYTES // 4)
                np.rint(values[block] * np.float32(scale), out=place[block], casting="unsafe")
        else:
            place[:] = values
    if wide:
        rest = np.concatenate(wide)
        for limb in reversed(range(LIMBS)):  # each step is exact in floating point
            digits = np.trunc(rest / _LIMB_WEIGHTS[limb])
            words.wide[limb] = digits
            rest -= digits * _LIMB_WEIGHTS[limb]
    return words


def _void(layout: Layout, flag: int) -> Words:
    # Zeros would not do: this total and the next would differ by exactly this silo's values.
    def noise(room: memoryview) -> None:
        room[:] = os.urandom(len(room))

    words = Words(layout)
    words.add([noise])
    words.long[:CONTROL_WORDS] = np.arange(CONTROL_WORDS) == flag
    return words


def decode(words: Words, exponents: list[int]) -> Arrays:
    """The total, once its masks have cancelled. It takes over the memory of `words`."""
    if words.long[_CHECK]:
        raise UselessTotal(
            "The masks did not cancel, so the total is useless: the silos were not all shown the "
            "same thing. Check that they run the same version of cosilo, and run the study again."
        )
    if words.long[_NOT_FINITE]:
        raise UselessTotal(NOT_FINITE)
    if words.long[_OVERFLOW]:
        raise Overflow("A silo's update did not fit the agreed scale. Run the study again.")
    carry(words.wide)
    signs = np.where(words.wide[-1] >> 31, -1, 1)
    words.wide *= signs
    carry(words.wide)
    words.wide *= signs
    total = {}
    for (name, place, scale), (_, dtype, shape) in zip(
        _places(words, exponents), words.layout, strict=True
    ):
        if dtype == "float64":
            place = (place * _LIMB_WEIGHTS[:, None]).cumsum(axis=0)[-1]
        elif dtype == "float32":
            whole, place = place, place.view("<f4")
            for start in range(0, len(place), BLOCK_BYTES // 4):
                block = slice(start, start + BLOCK_BYTES // 4)
                place[block] = whole[block].astype(np.float32) * np.float32(1 / scale)
        total[name] = place.reshape(shape)
    return total
