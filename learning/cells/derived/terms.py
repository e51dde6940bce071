"""An expression as a tree, and what each of its operations takes, gives and does.

Every value is a float, and NaN if it is missing: a flag is 0 or 1, a date is days since 1970, and
a text is its place in a list of words.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from ....core.arrays import Array

ValueKind = Literal["number", "flag", "date", "text"]
# Beyond these a value's square would not fit the masked sum, where the leverage test needs it.
SMALLEST, LARGEST = 1e-12, 1e15


@dataclass(frozen=True)
class Term:
    op: str  # "input", "constant", "one_of", "like" or one of `OPERATIONS`
    args: tuple["Term", ...] = ()
    value: Any = None  # an input's name, a constant, a list of them or a pattern
    kind: ValueKind = "number"

    @cached_property
    def size(self) -> int:
        return 1 + sum(arg.size for arg in self.args)

    @cached_property
    def depth(self) -> int:
        return 1 + max((arg.depth for arg in self.args), default=0)

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of the table's columns that it reads."""
        own = [self.value] if self.op == "input" else []
        return frozenset(own).union(*(arg.names for arg in self.args))

    def walk(self) -> Iterator["Term"]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    @property
    def choices(self) -> tuple["Term", ...]:
        """The arguments of which it takes one, if that is what it does."""
        return self.args[self.op == "if" :] if self.op in CHOOSING else ()


class Operation(NamedTuple):
    apply: Callable[..., Array]
    signatures: str  # a letter for each argument and one for the result; "+" repeats the last


def _comparison(holds: Callable[[Array, Array], Array], more: str = "") -> Operation:
    return Operation(
        lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, holds(a, b)), f"nnf ddf {more}"
    )


def _calendar(unit: str, days: Array) -> Array:
    counted = np.nan_to_num(days).astype(np.int64).astype("M8[D]").astype(f"M8[{unit}]")
    return np.where(np.isnan(days), np.nan, counted.astype(np.int64))


def _round(values: Array, digits: Array) -> Array:
    """Rounds to so many decimals. Halves go away from zero, as in SQL."""
    return np.asarray(np.trunc(values * 10**digits + np.copysign(0.5, values)) / 10**digits)


def _logarithm(values: Array, base: Array) -> Array:
    return np.asarray(np.log(values) / np.log(base))


KINDS: dict[str, ValueKind] = {"n": "number", "f": "flag", "d": "date", "t": "text"}
CHOOSING = "if", "COALESCE", "GREATEST", "LEAST"
OPERATIONS = {
    "+": Operation(np.add, "nnn dnd ndd"),
    "-": Operation(np.subtract, "nnn ddn dnd"),
    "*": Operation(np.multiply, "nnn"),
    "/": Operation(np.divide, "nnn"),
    "<": _comparison(np.less),
    "<=": _comparison(np.less_equal),
    ">": _comparison(np.greater),
    ">=": _comparison(np.greater_equal),
    "=": _comparison(np.equal, "fff ttf"),
    "AND": Operation(lambda a, b: np.where((a == 0) | (b == 0), 0.0, a * b), "fff"),
    "OR": Operation(lambda a, b: np.where((a == 1) | (b == 1), 1.0, a + b), "fff"),
    "NOT": Operation(lambda a: 1 - a, "ff"),
    "IS NULL": Operation(lambda a: np.isnan(a) * 1.0, "nf df tf"),
    # SQL would take the ELSE of an unknown condition, and so band a missing age as old.
    "if": Operation(
        lambda test, a, b: np.where(test == 1, a, np.where(test == 0, b, np.nan)),
        "ffff fnnn fddd fttt",
    ),
    "COALESCE": Operation(
        lambda *all: reduce(lambda a, b: np.where(np.isnan(a), b, a), all), "f+f n+n d+d t+t"
    ),
    "GREATEST": Operation(lambda *all: reduce(np.maximum, all), "f+f n+n d+d"),
    "LEAST": Operation(lambda *all: reduce(np.minimum, all), "f+f n+n d+d"),
    "LN": Operation(np.log, "nn"),
    "LOG10": Operation(np.log10, "nn"),
    "LOG2": Operation(np.log2, "nn"),
    "LOG1P": Operation(np.log1p, "nn"),
    "LOG": Operation(_logarithm, "nnn"),
    "EXP": Operation(np.exp, "nn"),
    "SQRT": Operation(np.sqrt, "nn"),
    "POWER": Operation(lambda a, b: np.where(np.isnan(a + b), np.nan, np.power(a, b)), "nnn"),
    "ABS": Operation(np.abs, "nn"),
    "FLOOR": Operation(np.floor, "nn"),
    "CEIL": Operation(np.ceil, "nn"),
    "ROUND": Operation(_round, "nnn"),
    "INTEGER": Operation(np.trunc, "nn"),
    "DOUBLE": Operation(np.asarray, "nn"),
    "DATE": Operation(np.asarray, "dd"),
    "YEAR": Operation(lambda days: _calendar("Y", days) + 1970, "dn"),
    "MONTH": Operation(lambda days: _calendar("M", days) % 12 + 1, "dn"),
}


def apply(op: str, *values: Array) -> Array:
    """One operation's result. What is no finite number, such as ln(0) or 1/0, is missing."""
    with np.errstate(all="ignore"):
        result = OPERATIONS[op].apply(*values)
        size = np.abs(result)
        if not ((size > LARGEST) | ((size < SMALLEST) & (size > 0))).any():
            return result
        return np.where(size > LARGEST, np.nan, np.where(size < SMALLEST, 0.0, result))
