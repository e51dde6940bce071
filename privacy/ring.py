"""Vectors of words that add modulo a power of two, so that a random mask hides them wholly.

An upload has wide words (320 bits, as ten 32-bit limbs) for float64 values, long words (64 bits)
for int64 values and the control words, and short words (32 bits) for int32 and float32 values.
Values of int16 and int8 have narrow words of their own size.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

LIMBS = 10
CONTROL_WORDS = 3
BLOCK_BYTES = 1 << 17  # small enough that a block and its masks stay in the processor's cache

# Each array's name, type and shape, in the order of its words.
Kind = Literal["float64", "int64", "float32", "int32", "int16", "int8"]
Layout = tuple[tuple[str, Kind, tuple[int, ...]], ...]
# Fills a buffer with the next bytes of an upload or a mask.
Stream = Callable[[memoryview], object]
Block = tuple[NDArray[Any], np.dtype[Any]]  # some words, and their type on the wire


def _lengths(layout: Layout) -> tuple[int, ...]:
    def count(*types: str) -> int:
        return sum(math.prod(shape) for _, dtype, shape in layout if dtype in types)

    long, short = CONTROL_WORDS + count("int64"), count("float32", "int32")
    return LIMBS * count("float64"), long, short, count("int16"), count("int8")


def size_in_bytes(layout: Layout) -> int:
    limbs, long, short, halves, bytes = _lengths(layout)
    return 4 * limbs + 8 * long + 4 * short + 2 * halves + bytes


def carry(limbs: NDArray[np.int64]) -> None:
    """Bring each limb (a row, least significant first) into [0, 2^32), in place."""
    for i in range(LIMBS - 1):
        limbs[i + 1] += limbs[i] >> 32
    limbs &= 0xFFFFFFFF


def _adding(blocks: list[Block], plus: Sequence[Stream], minus: Sequence[Stream]) -> Iterator[None]:
    """Adds and subtracts the streams, one block at each step.

    It is no method of `Words`, since a cycle of references would keep those from being freed.
    """
    signed = [(stream, np.add) for stream in plus] + [(stream, np.subtract) for stream in minus]
    buffer = memoryview(bytearray(max(len(block) * dtype.itemsize for block, dtype in blocks)))
    for block, dtype in blocks:
        incoming = np.frombuffer(buffer, dtype, len(block))
        room = buffer[: incoming.nbytes]
        for stream, operation in signed:
            stream(room)
            operation(block, incoming, out=block)
        yield


class Words:
    def __init__(self, layout: Layout) -> None:
        limbs, long, short, halves, bytes = _lengths(layout)
        self.layout = layout
        self.wide = np.zeros((LIMBS, limbs // LIMBS), np.int64)  # carries wait in the upper half
        self.long = np.zeros(long, "<u8")
        self.short = np.zeros(short, "<u4")
        self.narrow: list[NDArray[Any]] = [np.zeros(halves, "<u2"), np.zeros(bytes, "u1")]
        self._masking: Iterator[None] | None = None  # each step masks one more block
        self._masked = 0

    def _blocks(self) -> Iterator[Block]:
        """All the words, in blocks, in the order in which they travel."""
        for words in (self.wide.reshape(-1), self.long, self.short, *self.narrow):
            dtype = np.dtype("<u4") if words.dtype == np.int64 else words.dtype
            length = BLOCK_BYTES // dtype.itemsize
            yield from ((words[i : i + length], dtype) for i in range(0, len(words), length))

    def add(self, plus: Sequence[Stream], minus: Sequence[Stream] = ()) -> None:
        for _ in _adding([*self._blocks()], plus, minus):
            pass

    def mask(self, plus: Sequence[Stream], minus: Sequence[Stream]) -> None:
        """As `add`, but `buffers` does it, to each block just before that is sent."""
        self._masking = _adding([*self._blocks()], plus, minus)

    def _mask_up_to(self, blocks: int) -> None:
        while self._masking and self._masked < blocks:
            next(self._masking)
            self._masked += 1

    def buffers(self) -> Iterator[memoryview]:
        """The bytes that a silo sends, which `add` reads back. They are the same each time."""
        blocks = [block for block, _ in self._blocks()]
        wide = sum(block.dtype == np.int64 for block in blocks)
        self._mask_up_to(wide)
        carry(self.wide)
        yield from _views(self.wide.astype("<u4"))
        for count, block in enumerate(blocks[wide:], wide + 1):
            self._mask_up_to(count)
            yield from _views(block)

    def receiver(self) -> Callable[[bytes | memoryview], None]:
        """A function that adds one upload to these words, in pieces of any length."""
        blocks, held = self._blocks(), bytearray()
        waiting = next(blocks)

        def receive(piece: bytes | memoryview) -> None:
            nonlocal waiting
            rest = memoryview(held + piece if held else piece)
            while len(rest) >= (dtype := waiting[1]).itemsize:
                count = min(len(block := waiting[0]), len(rest) // dtype.itemsize)
                block[:count] += np.frombuffer(rest, dtype, count)
                rest = rest[count * dtype.itemsize :]
                waiting = (block[count:], dtype) if count < len(block) else next(blocks, waiting)
            held[:] = rest

        return receive

    def memory(self) -> list[memoryview]:
        """The words as they are held, to move a total between the coordinator's processes."""
        return _views(self.wide, self.long, self.short, *self.narrow)


def _views(*parts: NDArray[Any]) -> list[memoryview]:
    return [part.reshape(-1).view(np.uint8).data for part in parts if part.size]
