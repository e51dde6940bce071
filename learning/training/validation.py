"""Training patients that are set aside for early stopping, so that the test rows choose nothing.

The engine runs a method that stops early through `Validation`. Each of its sums then finds only
the other patients in `rows.train`, and the opening counts are made again for the two parts.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import polars as pl

from ...core.arrays import Array, Arrays, under
from ...core.errors import CosiloError
from ..cells.columns import UNIT, exactly
from ..disclosure.counts import Counting
from ..method import Fit, Method, Outcome, Predictor, Rows, Sum, Sums
from ..method.sums import Call, Measure

T = TypeVar("T")
_SHARE = "validation.share"
_USUAL, _MOST = 0.2, 0.5
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # multiples of it scatter evenly (Knuth's hash)
_REMEDY = "Add rows or silos, or remove patience and stop_at and set rounds."


@dataclass(frozen=True)
class Parted(Rows):
    validation: pl.DataFrame = field(default_factory=pl.DataFrame)


def set_aside(frame: pl.DataFrame, classes: Sequence[str], share: float, silo: str) -> Array:
    """Which rows are for validation: whole patients, and that share of each outcome class."""
    extremes = [exactly(name).min().alias(f"least {i}") for i, name in enumerate(classes)]
    extremes += [exactly(name).max().alias(f"most {i}") for i, name in enumerate(classes)]
    patients = frame.group_by(UNIT).agg(extremes).sort(UNIT)
    units, strata = patients[UNIT].to_numpy(), np.zeros(patients.height, np.int64)
    if classes:
        strata = patients.drop(UNIT).to_struct().rank("dense").to_numpy()
    order = np.argsort(units.astype(np.uint64) * GOLDEN)
    # Rounding at random keeps the share right over many silos that have an event or two each.
    rng, chosen = np.random.default_rng(zlib.crc32(silo.encode())), np.zeros(len(units), bool)
    for stratum in np.unique(strata):
        members = order[strata[order] == stratum]
        chosen[members[: int(share * len(members) + rng.random())]] = True
    if chosen.all() or not chosen.any():  # a silo with two patients has a part in both
        chosen[order[:1]] = len(units) > 1 and not chosen.any()
    return np.isin(frame[UNIT].to_numpy(), units[chosen])


def classes_of(method: Method) -> list[str]:
    return [c.name for c in method.outcomes() if c.required and c.kind != "number"]


def share_of(method: Method) -> float:
    """A fifth, or as much more as brings the rarest class to `min_cell` despite rounding."""
    agreed, cells, classes = method.agreed, method.counts.cells, classes_of(method)
    sizes = [size for (name, _), size in cells.items() if name in classes and size]
    needed = agreed.min_cell + 1.5 * math.sqrt(agreed.silos)
    return min(max(needed / min(sizes, default=math.inf), _USUAL), _MOST)


def as_held_out(measure: Measure) -> Measure:
    """A check of training and test rows, made of the validation rows in the test rows' place."""

    def check(shown: Arrays, rows: Rows) -> Arrays:
        assert isinstance(rows, Parted)
        return dict(measure(shown, replace(rows, test=rows.validation, champion=None)))

    return check


def too_few(predictor: Predictor) -> CosiloError:
    agreed = predictor.agreed
    return CosiloError(
        "Early stopping sets training patients aside to watch, and there are too few: they must "
        f"come from {agreed.min_silos} silos (min_silos) and hold {agreed.min_cell} (min_cell) "
        f"events, and as many of each other outcome class. {_REMEDY}"
    )


class Validation:
    """Replaces a method's `listed` sums and its `run` with ones that set validation rows aside."""

    def __init__(self, method: Predictor) -> None:
        self.method = method
        self.counting = Counting(method, exact=any(sum.exact for sum in method.listed))
        for sum in self.counting.sums:
            sum.measure = as_held_out(sum.measure)
            sum.reveals += ", with validation rows set aside"
        own = *self.counting.sums, *method.listed
        self._parted = {sum: replace(sum, measure=self._parting(sum.measure)) for sum in own}
        self.sums: list[Sum] = list(self._parted.values())
        self._ending: Arrays = {}

    def _parting(self, measure: Measure) -> Measure:
        def parts(rows: Rows, share: float) -> dict[str, Any]:
            aside = set_aside(rows.train, classes_of(self.method), share, rows.silo)
            frames = {"train": rows.train.filter(~aside), "validation": rows.train.filter(aside)}
            return {**frames, "memo": {}}

        def parted(shown: Arrays, rows: Rows) -> Arrays:
            share = float(np.clip(shown[_SHARE], _USUAL, _MOST))
            found = rows.remember((self, share), lambda: parts(rows, share))
            shown = {name: array for name, array in shown.items() if name != _SHARE}
            return dict(measure(shown, Parted(**vars(rows) | found)))

        return parted

    def _relayed(self, calls: Sums[T], share: float) -> Sums[T]:
        """The same calls, on the parted rows. It notes how their rounds ended."""
        try:
            sum, given, loop = next(calls)
            while True:
                given = given | {_SHARE: np.array(share)}
                total = yield Call(self._parted.get(sum, sum), given, loop)
                self._ending = under("_ending", total) or self._ending
                sum, given, loop = calls.send(total)
        except StopIteration as stop:
            result: T = stop.value
            return result

    def run(self) -> Sums[Outcome | Fit]:
        method, whole, share = self.method, self.method.counts, share_of(self.method)
        self._ending = {}
        try:
            yield from self._relayed(self.counting.run(), share)
        except CosiloError as error:
            raise CosiloError(
                f"Early stopping sets {share:.0%} of the training patients aside, which leaves "
                f"too few to train on. Remove patience and stop_at, or mend this: {error}"
            ) from None
        if not method.counts.has_test(method.agreed, method.training.sample):
            raise too_few(method)
        method.counts = left = replace(  # what was found of the test rows still holds
            method.counts,
            dropped=whole.dropped,
            knots=whole.knots,
            silos_without_test=whole.silos_without_test,
            holds_test=whole.holds_test,
            test_allowed=whole.test_allowed,
        )
        fit = yield from self._relayed(method.run(), share)
        assert isinstance(fit, Fit)
        method.counts, outcome = whole, replace(fit.outcome, rows=whole.rows)
        return replace(fit, outcome=outcome | self._account(whole.rows - left.rows))

    def _account(self, rows: int) -> Outcome:
        if not self._ending:
            return Outcome()
        last, kept = int(self._ending["round"]), int(self._ending["kept"])
        ended = "stopped at" if self._ending["stopped"] else "ran to its end in"
        note = (
            f"Early stopping watched {rows:,} of the training rows, which were not trained on. "
            f"Training {ended} round {last}, and the model is the one that round {kept} made."
        )
        facts = {"validation_rows": rows, "stopped_at_round": last, "rounds_kept": kept}
        return Outcome(tables={"early_stopping": [dict(facts)]}, notes=[note])
