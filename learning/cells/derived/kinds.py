"""Whether each term is a number, a flag, a date or a text, worked out from the study alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from ....core.settings import suggestion
from ..columns import Feature
from ..dates import FAULTS, day_of
from ..spelling import fold
from .terms import KINDS, OPERATIONS, Term, ValueKind, apply

Declared = Mapping[str, Literal["date"] | Feature]
MAX_SIZE, MAX_STEPS = 1000, 100  # with the derived columns that it uses written out
_IN_WORDS = {"number": "a number", "flag": "a condition", "date": "a date", "text": "text"}


def input_term(name: str, declared: Declared) -> Term:
    given = declared.get(name)
    return Term(
        "input", value=name, kind="date" if given == "date" else "text" if given else "number"
    )


def _constant_as(term: Term, kind: ValueKind) -> Term | None:
    if term.value is None or (kind == "flag" and term.kind == "number" and term.value in (0, 1)):
        return replace(term, kind=kind)
    if (term.kind, kind) == ("text", "date") and (day := day_of(term.value)) not in (None, *FAULTS):
        return replace(term, value=day, kind=kind)
    return None


def as_kind(term: Term, kind: ValueKind, declared: Declared) -> Term | None:
    """The term where only this kind will do, if it can be read so. A flag counts as 0 or 1."""
    if term.op == "input":
        given = declared.get(term.value)
        fits = kind == "date" if given == "date" else kind != "text" or given is not None
        if term.kind == kind or (fits and term.kind not in ("flag", "date")):
            return replace(term, kind=kind)
    if term.kind == kind or (term.kind, kind) == ("flag", "number"):
        return term
    if term.op == "constant":
        return _constant_as(term, kind)
    choices = [as_kind(choice, kind, declared) for choice in term.choices]
    if not choices or None in choices or (kind == "text" and term.op in ("GREATEST", "LEAST")):
        return None
    return Term(term.op, (*term.args[: -len(choices)], *filter(None, choices)), kind=kind)


def _check_levels(sides: tuple[Term, ...], declared: Declared) -> None:
    """Refuses a comparison with a level that is not declared, which would match no row."""
    words = [side.value for side in sides if side.op == "constant" and side.kind == "text"]
    for side in sides:
        if (possible := values_of(side, declared)) is not None and side.names:
            for word in (word for word in words if word is not None and word not in possible):
                hint = suggestion(word, sorted(map(str, possible)))
                raise ValueError(f"{word!r:.50} is compared with levels that lack it; {hint}")


def _mismatch(op: str, args: tuple[Term, ...]) -> ValueError:
    given = " and ".join(
        _IN_WORDS[arg.kind] + (f" ({arg.value!r})" if arg.op == "input" else "") for arg in args
    )
    return ValueError(
        f"{'CASE' if op == 'if' else op} cannot take {given}. A column is a number unless "
        '[features] or [inputs] declares its levels, "text" or "date"'
    )


def _operation(op: str, args: tuple[Term, ...], declared: Declared) -> Term:
    """Types an operation, by the signature that reads the fewest arguments as another kind."""
    options = []
    for signature in OPERATIONS[op].signatures.split():
        letters, result = signature[:-1].replace("+", signature[0] * (len(args) - 1)), signature[-1]
        read = [as_kind(arg, KINDS[k], declared) for arg, k in zip(args, letters, strict=True)]
        if None not in read:
            changed = sum(
                KINDS[k] != arg.kind and bool(arg.names or arg.value is not None)
                for arg, k in zip(args, letters, strict=True)
            )
            options.append((changed, Term(op, tuple(filter(None, read)), kind=KINDS[result])))
    if not options:
        raise _mismatch(op, args)
    term = min(options, key=lambda option: option[0])[1]
    if op == "=":
        _check_levels(term.args, declared)
    if term.names or any(arg.op != "constant" or arg.kind == "text" for arg in term.args):
        return term
    value = float(apply(op, *(np.array(arg.value, float) for arg in term.args)))
    return Term("constant", value=None if np.isnan(value) else value, kind=term.kind)


def _matching(subject: Term, among: Term, declared: Declared) -> Term:
    """Types IN and LIKE, which the parser has read as "=" with a list or a pattern."""
    if among.op == "like":
        if (text := as_kind(subject, "text", declared)) is None:
            raise _mismatch("LIKE", (subject,))
        return Term("like", (text,), among.value, "flag")
    pairs = [_operation("=", (subject, value), declared).args for value in among.value]
    if not subject.names or len({value.kind for _, value in pairs}) > 1:
        raise ValueError("IN needs a column, and then a list of numbers or a list of texts")
    return Term("one_of", pairs[0][:1], tuple(value.value for _, value in pairs), "flag")


def typed(term: Term, named: Callable[[str], Term], declared: Declared) -> Term:
    """The parsed term with all its kinds worked out. `named` gives the term behind a name."""
    if term.size > MAX_SIZE or term.depth > MAX_STEPS:
        raise _too_large()
    if term.op in ("input", "constant"):
        return named(term.value) if term.op == "input" else term
    if term.op in ("one_of", "like"):
        raise ValueError("put brackets around IN or LIKE and what it tests")
    if term.op == "=" and term.args[1].op in ("one_of", "like"):
        found = _matching(typed(term.args[0], named, declared), term.args[1], declared)
    else:
        if term.op == "=" and Term("constant") in term.args:
            raise ValueError("nothing equals NULL; write IS NULL")
        found = _operation(term.op, tuple(typed(a, named, declared) for a in term.args), declared)
    if found.size > MAX_SIZE or found.depth > MAX_STEPS:
        raise _too_large()
    return found


def _too_large() -> ValueError:
    return ValueError(
        f"with the derived columns that it uses, it may have {MAX_SIZE} terms, at most "
        f"{MAX_STEPS} steps deep; simplify it"
    )


def values_of(term: Term, declared: Declared) -> set[float | str] | None:
    """All the values that a term can have, or None if the study does not tell."""
    if term.op == "constant":
        return {term.value} - {None}
    if term.kind == "flag":
        return {0.0, 1.0}
    if term.op == "input" and term.kind == "text":
        given = declared[term.value]
        return set(map(fold, given.levels)) if isinstance(given, Feature) and given.levels else None
    each = [values_of(choice, declared) for choice in term.choices]
    return set().union(*filter(None, each)) if each and None not in each else None
