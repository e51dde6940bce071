"""Telling glibc's allocator to keep freed memory, which the next round would only ask for again.

Left to itself it hands every large block back to the kernel, which must clear it before each use.
"""

import ctypes
from contextlib import suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # of mallopt(3)
_KEPT_BYTES = 256 << 20


def keep_freed_memory() -> None:
    """With another C library, or a glibc that refuses so large a threshold, nothing changes."""
    with suppress(AttributeError):
        if (mallopt := ctypes.CDLL(None).mallopt)(_MMAP_THRESHOLD, _KEPT_BYTES // 4):
            mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)


def release_freed_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
