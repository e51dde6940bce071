"""What the leverage test must see of an expression, besides its result.

The sum of `FLOOR(age) + cd4 * (id = 7) / 1000` shows one patient's cd4 in its decimals, though no
row stands out. So what is added up, and each condition that picks rows, is tested as if it were
published too. A product can hide such pieces, and then the operator must accept the risk.
"""

import math
from collections.abc import Iterator

from .terms import Term

_ZERO = Term("constant", value=0.0)
_SHIFT = 1e4  # added to an input, this leaves its variation far above the test's tolerance
# Many roots or logarithms in turn would flatten a column to within that tolerance.
_LEAST_POWER, _MOST_BENDS, _BENDS = 0.1, 3, ("LN", "LOG", "SQRT", "POWER")
_POWERS = "SQRT", "POWER"
_MOST_DIGITS = 9  # of its constant factors together, so that none makes chosen rows underflow
_STEPS = "FLOOR", "CEIL", "ROUND", "INTEGER", "YEAR", "MONTH"


def _within(test: Term, piece: Term) -> Term:
    return Term("if", (test, piece, _ZERO), kind=piece.kind)


def _whole(term: Term) -> Iterator[Term]:
    if term.names and term.kind in ("number", "flag"):
        yield term
    yield from _inner(term)


def _inner(term: Term) -> Iterator[Term]:
    if term.kind == "flag" and len(term.names) < 2:
        return
    if term.op == "if":
        test, *branches = term.args
        yield from _whole(test)
        for picks, branch in zip((test, Term("NOT", (test,), kind="flag")), branches, strict=True):
            yield from (_within(picks, piece) for piece in _whole(branch))
    elif term.op in ("AND", "OR"):  # the second would single out a lone patient who has both
        yield from _whole(term.args[0])
        yield from _inner(term.args[1])
    elif term.kind == "flag" and not term.choices:  # what is only compared is in no sum
        yield from (piece for arg in term.args for piece in _whole(arg) if piece.kind == "flag")
    else:
        for arg in term.args:
            is_factor = term.op in ("*", "/") and _is_parted(arg)
            is_added = term.op in ("+", "-") or term.choices
            yield from _whole(arg) if is_added or is_factor else _inner(arg)
        if term.op == "COALESCE":  # which of them it takes
            yield from (Term("IS NULL", (choice,)) for choice in term.choices[:-1])
        else:
            yield from (Term("-", (term, choice)) for choice in term.choices if choice.names)


def picks_rows(term: Term) -> bool:
    """Whether it can be one thing in rows that the analyst chooses, and another in the rest."""
    return any(each.op in _STEPS or each.choices or each.kind == "flag" for each in term.walk())


def _is_parted(term: Term) -> bool:
    return picks_rows(term) or any(each.op in ("+", "-") for each in term.walk())


def _is_curve(term: Term) -> bool:
    """Whether it is a chain of functions of one input, such as `ln(stay + 1)`."""
    varying = [arg for arg in term.args if arg.names]
    if term.choices or len(varying) != 1:
        return term.op == "input"
    if term.op in ("+", "-"):
        shifts = (abs(arg.value or 0) for arg in term.args if not arg.names)
        return varying[0].op == "input" and max(shifts) <= _SHIFT
    return varying[0].kind != "flag" and _is_curve(varying[0])


def _is_kinked(term: Term) -> bool:
    """Whether a curve can equal its input in all but the rows past some point, as `ABS` can."""
    return sum(2 * (each.op == "ABS") + (each.op in _POWERS) for each in term.walk()) > 1


def pieces(term: Term, *, as_levels: bool) -> list[Term]:
    """The terms to test beside this one. Bands of one input need none: each level is tested."""
    if as_levels and len(term.names) < 2:
        return []
    if not as_levels and term.kind != "flag" and _is_curve(term):
        return [each for each in term.walk() if each.op == "input"] * _is_kinked(term)
    found = _whole(term) if term.kind == "flag" and not as_levels else _inner(term)
    return list(dict.fromkeys(found))


def _numbers(term: Term) -> set[str]:
    """The inputs, other than dates, that its value is worked out from."""
    if term.op == "input":
        return {term.value} if term.kind != "date" else set()
    return set().union(*map(_numbers, term.choices or term.args))


def mixes(term: Term) -> bool:
    """Whether one value could hold two inputs, as `1000 * id + cd4` does and dates do not."""
    varying = [arg for arg in term.choices or term.args if arg.names]
    if len(term.names) < 2:
        return False
    if term.choices:
        is_mixed = sum(len(_numbers(choice)) for choice in varying) > len(_numbers(term))
    else:
        is_mixed = len(varying) > 1 and any(arg.kind != "date" for arg in varying)
    return is_mixed or any(map(mixes, varying))


def _order(term: Term) -> float:
    """How many varying factors may be multiplied in it."""
    if term.op == "input" or term.kind == "flag" or not term.names:
        return float(bool(term.names))
    orders = [_order(arg) for arg in term.args]
    if term.op == "EXP" or (term.op == "POWER" and term.args[1].op != "constant"):
        return math.inf
    if term.op == "POWER":
        power = abs(term.args[1].value or 0)
        return orders[0] * max(power, 1) if power >= _LEAST_POWER else math.inf
    return sum(orders) if term.op in ("*", "/", "LOG") else max(orders)


def _bends(term: Term) -> int:
    return term.op.startswith(_BENDS) + max(map(_bends, term.args), default=0)


def can_pack(term: Term) -> bool:
    """Whether its sum could hold others, at several scales, that are not among its `pieces`."""
    most = 2 if _is_parted(term) and not _is_curve(term) else 4
    factors = (arg for each in term.walk() if each.op in ("*", "/") for arg in each.args)
    digits = sum(abs(math.log10(abs(arg.value or 1))) for arg in factors if arg.op == "constant")
    is_wide = _order(term) > most or _bends(term) > _MOST_BENDS or digits > _MOST_DIGITS
    return is_wide and term.kind != "flag"
