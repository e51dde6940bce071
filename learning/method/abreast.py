"""Independent work that advances in the same sums, so that more of it adds bytes and no trips."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ...core.arrays import NO_ARRAYS, Arrays, under
from ...core.errors import CosiloError
from .rows import Rows
from .sums import Call, Sum, Sums, Total, broadcast

T = TypeVar("T")


def _by_part(arrays: Arrays) -> defaultdict[int, Arrays]:
    parts: defaultdict[int, Arrays] = defaultdict(dict)
    for name, array in arrays.items():
        part, _, own = name.partition(".")
        parts[int(part)][own] = array
    return parts


def _joined(parts: Mapping[int, Arrays]) -> Arrays:
    return {f"{part}.{name}": array for part, own in parts.items() for name, array in own.items()}


def _measure(sums: Mapping[int, Sum], shown: Arrays, rows: Rows) -> Arrays:
    own = _by_part({name: array for name, array in shown.items() if name != "parts"})
    parts = shown["parts"].tolist()
    return _joined({part: sums[part].contribute(own[part], rows) for part in parts})


def _first_progress(first: Sum, shown: Arrays, total: Total) -> dict[str, float]:
    own = Total(under("0", total), total.silos)
    return first.progress(under("0", shown), own) if own else {}


class Abreast:
    """Runs numbered parts side by side. Their lists of sums are alike, and are joined by place.

    If they are `led`, rounds have the progress of part 0, for as long as it is among them.
    """

    def __init__(self, parts: Mapping[int, Sequence[Sum]], *, led: bool = False) -> None:
        self._places = {sum: place for sums in parts.values() for place, sum in enumerate(sums)}
        self.sums: list[Sum] = []
        for alike in zip(*parts.values(), strict=True):
            if any(sum.release or sum.times != alike[0].times for sum in alike):
                raise CosiloError("Sums that run abreast must be alike, and without noise.")
            measure = partial(_measure, dict(zip(parts, alike, strict=True)))
            progress = partial(_first_progress, alike[0]) if led else Sum.progress
            self.sums.append(replace(alike[0], measure=measure, progress=progress))

    def run(self, runs: Mapping[int, Sums[T]], common: Arrays = NO_ARRAYS) -> Sums[dict[int, T]]:
        """The result of each part that is to run. One that is ahead waits for the others.

        `common` is shown with every sum, for a caller that has wrapped their measures.
        """
        calls: dict[int, Call] = {}
        results: dict[int, T] = {}
        answers: dict[int, Any] = dict.fromkeys(runs)
        while True:
            for part, answer in answers.items():
                try:
                    calls[part] = runs[part].send(answer)
                except StopIteration as stop:
                    results[part] = stop.value
            if not calls:
                return {part: results[part] for part in runs}
            if any(call.loop for call in calls.values()):
                raise CosiloError("Loops cannot run abreast. Run them in turn.")
            place = min(self._places[call.sum] for call in calls.values())
            due = [part for part, call in calls.items() if self._places[call.sum] == place]
            shown = _joined({part: broadcast(calls.pop(part).given) for part in due})
            total = yield from self.sums[place](common | shown | {"parts": np.array(due)})
            own = _by_part(total)
            answers = {part: Total(own[part], total.silos) for part in due}
