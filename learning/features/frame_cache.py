"""Remembering what was computed from a frame, for as long as that frame lives."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import polars as pl

T = TypeVar("T")


class FrameCache(Generic[T]):
    """A function of a frame, computed once. It serves `score`, which has no `Rows.remember`."""

    def __init__(self, compute: Callable[[pl.DataFrame], T]) -> None:
        self._compute = compute
        self._kept: dict[int, tuple[weakref.ref[pl.DataFrame], T]] = {}

    def __call__(self, frame: pl.DataFrame) -> T:
        key, kept = id(frame), self._kept
        if key not in kept:
            kept[key] = weakref.ref(frame, lambda _: kept.pop(key, None)), self._compute(frame)
        return kept[key][1]
