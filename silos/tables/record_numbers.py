"""Refusing to compute with a column that numbers the rows.

An analyst knows such a column for every patient. With it as a time, or bent by a formula, each
patient has a known weight of their own, and a result's digits can be solved for all the outcomes.
"""

from collections.abc import Iterator

import numpy as np

from ...core.arrays import Array
from ...core.errors import DataError
from ...learning.cells.derived.terms import Term
from ...learning.cells.reader import Cells
from ...learning.features.follow_up import FollowUpOptions
from ...learning.method import Method

_DUE_TIES = 10  # measurements would have none at most once in e^10 tables


def _due_ties(ordered: Array) -> float:
    count, span = len(ordered), ordered[-1] - ordered[0] + 1
    return float(count + span * np.expm1(-count / span))


def is_record_number(values: Array) -> bool:
    """Whole numbers with no tie, though they lie so close that chance would give many."""
    if len(values := values[~np.isnan(values)]) <= _DUE_TIES or (values % 1).any():
        return False
    values, tail = np.sort(values), len(values) // 10
    if not np.diff(values).all():
        return False
    middle = values[tail : len(values) - tail]  # which a stray number does not stretch
    return max(_due_ties(values), _due_ties(middle)) >= _DUE_TIES


def _operands(term: Term) -> Iterator[str]:
    """The inputs of a number, less those that only its conditions read."""
    if term.kind == "number":
        yield from [term.value] * (term.op == "input")
        yield from (name for arg in term.args for name in _operands(arg))


def _bent(method: Method) -> Iterator[str]:
    options, terms = method.options, method.derivation.terms
    times = (options.time, options.entry) if isinstance(options, FollowUpOptions) else ()
    for name in (column.name for column in method.columns() if column.kind == "number"):
        feature = method.analysis.features.get(name)
        if name in terms:
            yield from _operands(terms[name])
        elif name in times or (feature and feature.knots):
            yield name


def refuse_record_numbers(cells: Cells, method: Method) -> None:
    """Refuse such a column. It is judged over the whole table, so that no filter plays a part."""
    for name in dict.fromkeys(_bent(method)):
        if is_record_number(cells.numbers(name).values.to_numpy()):
            raise DataError(
                f"Column {name!r} numbers the rows. As a time, with knots or in a formula, it "
                "would give away each patient's outcome. Use a column that was measured.",
                "Its values are whole, lie close together, and never repeat.",
            )
