"""`bits`: updates as small whole numbers, in both directions, with error feedback.

What rounding leaves out of one update is added to the next, as in Karimireddy et al., "Error
Feedback Fixes SignSGD" (ICML 2019). The first round finds the scales and the last sends all that is
still owed, so both are at full precision.
"""

import numpy as np

from ...core.arrays import Array, Arrays
from ...core.errors import NOT_FINITE, CosiloError

# In a state, under a prefix that no model takes for its own: the unit of each block in the silos'
# next uploads, and the last change to the weights, as whole numbers and the unit of each block.
UNITS, _DIGITS, _WORTH = "increment.units", "increment.digits", "increment.worth"
OWED = "owed"  # in a silo's `local`: what rounding has left out of its uploads so far
_LARGE = 100_000  # parameters, from which 16 bits are the default
_FEWEST_LEVELS = 3, 255  # on each side of zero, of a silo's share: if asked for, and by default
_BLOCKS, _SHORTEST = 256, 4096
_TINY = 1e-30


def _blocks(size: int) -> list[slice]:
    """The parts of a vector that each have a unit of their own, and fit the processor's cache."""
    length = max(_SHORTEST, -(-size // _BLOCKS))
    return [slice(first, first + length) for first in range(0, size, length)]


def _peak(values: Array) -> Array:
    return np.asarray(np.maximum(values.max(), -values.min()))


def _round(values: Array, unit: Array, most: int, digits: Array) -> None:
    """Into `digits`, as whole units up to `most`. What they leave out stays in `values`."""
    whole = values / unit
    np.rint(whole, out=whole).clip(-most, most, out=whole)
    digits[:] = whole
    whole *= unit
    values -= whole


def _added(base: Array | None, digits: Array, units: Array) -> Array:
    """`base` plus digits times their block's unit. Every machine gets the same bits, since each
    step is one rounded operation."""
    values = np.empty(len(digits), units.dtype)
    for block, part in enumerate(_blocks(len(digits))):
        np.multiply(digits[part], units[block], out=values[part])
        if base is not None:
            values[part] += base[part]
    return values


def has_increment(state: Arrays) -> bool:
    """Whether a silo that has the state before it can do without its `weights`."""
    return _DIGITS in state


def incremented(before: Arrays, state: Arrays) -> Arrays:
    """The state with its `weights`, from its increment and the weights `before` it."""
    digits, worth, weights = state[_DIGITS], state.get(_WORTH), before.get("weights")
    if weights is None or worth is None or digits.shape != weights.shape:
        raise CosiloError("The coordinator sent a change to a model that this silo does not have.")
    return state | {"weights": _added(weights, digits, worth)}


class Compression:
    def __init__(self, bits: int | None, silos: int, sample: float | None = None) -> None:
        """A sum has at most so many `silos`, which may be a `sample` of them all."""
        self._asked, self._silos, self._sample = bits, silos, sample
        if bits and self._most(bits) < _FEWEST_LEVELS[0]:
            raise CosiloError(
                f"[training] bits = {bits} is too few for the sum of {silos} silos. Use 16."
            )

    def _most(self, bits: int) -> int:
        """The largest whole number that a silo may send, so that the sum cannot wrap around."""
        return int(2 ** (bits - 1) - 1) // self._silos

    def _bits(self, weights: Array) -> int | None:
        """None for full precision. One sample's changes are no sure guide to the next one's."""
        is_large = weights.size >= _LARGE and self._most(16) >= _FEWEST_LEVELS[1]
        bits = self._asked or (16 if is_large and not self._sample else 32)
        return bits if bits < 32 else None

    def upload(self, state: Arrays, change: Array, local: Arrays) -> Arrays:
        """At a silo: its `change` as it is to be sent. This takes over the memory of `change`."""
        if (bits := self._bits(change)) is None:
            return {"change": change}
        owed, peaks = local.pop(OWED, None), []
        digits = np.empty(len(change), f"int{bits}") if UNITS in state else None
        for block, part in enumerate(_blocks(len(change))):
            if owed is not None:
                change[part] += owed[part]
            peaks.append(_peak(change[part]))
            if digits is not None:
                _round(change[part], state[UNITS][block], self._most(bits), digits[part])
        if digits is not None:
            local[OWED], change = change, digits
        # A high power makes the sum follow the silo whose changes are largest.
        return {"change": change, "peaks": np.array(peaks, np.float64) ** 4}

    def change(self, state: Arrays, total: Arrays) -> Array:
        """At the coordinator, the sum of the silos' changes."""
        return _added(None, total["change"], state[UNITS]) if UNITS in state else total["change"]

    def broadcast(self, before: Arrays, after: Arrays, total: Arrays, left: int) -> Arrays:
        """The next state, with so many rounds `left`. It takes over the memory of its weights."""
        old, owed = before["weights"], after["weights"]
        if (bits := self._bits(old)) is None:
            return after
        after = {name: a for name, a in after.items() if name not in (UNITS, _DIGITS, _WORTH)}
        if "_owed" in after:
            owed += after.pop("_owed")
        if not left:
            return after
        if left > 1:
            peaks = total["peaks"] ** (1 / 4)
            if self._sample:  # room is kept for a large silo until it is likely to be drawn again
                earlier = (1 - self._sample / 2) * before.get("_peaks", 0)
                peaks = after["_peaks"] = np.maximum(peaks, earlier)
            # The more levels a silo has, the more of them are kept for changes that grow.
            units = peaks / (2 * self._most(bits) ** (3 / 4))
            after[UNITS] = np.maximum(units, _TINY).astype(old.dtype)
        most, blocks = 2 ** (bits - 1) - 1, _blocks(len(old))
        digits, worth = np.empty(len(old), f"int{bits}"), np.empty(len(blocks), old.dtype)
        for block, part in enumerate(blocks):
            owed[part] -= old[part]
            worth[block] = np.maximum(_peak(owed[part]) / most, _TINY)
            if not np.isfinite(worth[block]):
                raise CosiloError(NOT_FINITE)
            _round(owed[part], worth[block], most, digits[part])
        return incremented(before, after | {_DIGITS: digits, _WORTH: worth, "_owed": owed})
