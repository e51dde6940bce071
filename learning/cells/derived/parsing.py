"""From an expression's text to its tree, by Polars' SQL parser.

Polars opens a subquery's files while it parses. So it is shown only the words listed here, with a
placeholder for every name and constant. Its tree is then matched against those that it gives for
`_FORMS`, so that nothing else passes, however its version writes them.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import polars as pl

from ....core.settings import suggestion
from ..dates import FAULTS, day_of
from ..spelling import fold
from .terms import LARGEST, Term

MAX_LENGTH, MAX_TOKENS, MAX_DEPTH = 4000, 300, 100
_MAX_BRACKETS = 12
_MAX_DOUBLINGS = 10  # BETWEEN and NULLIF hold their first argument twice

_UNARY = ["LN", "LOG10", "LOG2", "LOG1P", "EXP", "SQRT", "ABS", "FLOOR", "CEIL", "DATE"]
_VARIADIC = ["COALESCE", "GREATEST", "LEAST"]
_FUNCTIONS = [*_UNARY, *_VARIADIC, "LOG", "POWER", "POW", "ROUND", "NULLIF", "IF", "CAST"]
_FUNCTIONS += ["YEAR", "MONTH", "EXTRACT", "DATEDIFF"]
_KEYWORDS = {"CASE", "WHEN", "THEN", "ELSE", "END", "AND", "OR", "NOT", "BETWEEN"}
_TYPES = {"DATE": "DATE", "INT": "BIGINT", "INTEGER": "BIGINT", "BIGINT": "BIGINT"}
_TYPES |= {"FLOAT": "DOUBLE", "DOUBLE": "DOUBLE"}

# Habits from R and Python, which get their own advice if an expression cannot be read.
_HABITS = {
    r"==": "write = in place of ==",
    r"\*\*": "write POWER(x, 2) for a power",
    r"(?i)\bLOG\s*\([^,]*$": "write LN(x) for the natural logarithm, or LOG10(x) or LOG(x, base)",
}

_NUMBER, _TEXT = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?", r"'(?:[^']|'')*'"
_LITERAL = rf"-?{_NUMBER}|{_TEXT}"
_TOKEN = re.compile(
    rf"""(?P<kept>IS\s+(?:NOT\s+)?NULL\b | DATEDIFF\s*\(\s*'days?'
        | EXTRACT\s*\(\s*(?:YEAR|MONTH)\s+FROM\b | <= | >= | <> | != | -(?!-) | [+*/<>=(),])
    | (?:AS\s+|(?P<colons>::)\s*)(?P<type>\w+)
    | (?P<negated>NOT\s+)?(?:LIKE\s*(?P<pattern>{_TEXT})
        | IN\s*\(\s*(?P<list>(?:{_LITERAL})(?:\s*,\s*(?:{_LITERAL}))*)\s*\))
    | DATE\s*(?P<date>{_TEXT}) | (?P<literal>(?>{_NUMBER})(?!\w) | {_TEXT})
    | "(?P<quoted>(?:[^"]|"")+)" | (?P<word>[^\W\d]\w*)(?P<call>(?=\s*\())? | (?P<other>\S+)""",
    re.IGNORECASE | re.VERBOSE,
)
_WORDS = {
    "NULL": Term("constant"),
    "TRUE": Term("constant", value=1.0, kind="flag"),
    "FALSE": Term("constant", value=0.0, kind="flag"),
}


def _constant(text: str) -> Term:
    if text.startswith("'"):
        return Term("constant", value=fold(text[1:-1].replace("''", "'")), kind="text")
    if abs(float(text)) > LARGEST:
        raise ValueError(f"{text:.30} is above {LARGEST:g}; use a smaller number")
    return Term("constant", value=float(text))


def _leaf(token: re.Match[str]) -> Term:
    if token["list"]:
        listed = re.findall(_LITERAL, token["list"], re.IGNORECASE)
        return Term("one_of", value=tuple(map(_constant, listed)))
    if token["pattern"]:
        return Term("like", value=_constant(token["pattern"]).value)
    if token["date"]:
        if (day := day_of(token["date"][1:-1])) is None or day in FAULTS:
            raise ValueError(f"{token['date']:.30} is no date; write it as DATE '2024-12-31'")
        return Term("constant", value=day, kind="date")
    if token["literal"]:
        return _constant(token["literal"])
    if token["quoted"]:
        return Term("input", value=token["quoted"].replace('""', '"'))
    return _WORDS.get(token["word"].upper(), Term("input", value=token["word"]))


def _words(text: str, leaves: list[Term]) -> Iterator[str]:
    """What Polars is shown. A placeholder is a place in `leaves`."""
    for token in _TOKEN.finditer(text):
        word = (token["word"] or "").upper()
        if token["other"]:
            raise ValueError(
                f"cannot read {token['other'][:30]!r}; use plain signs, POWER(x, 2) for a power, "
                "'single' quotes for text, and \"double\" ones for a column name with other signs"
            )
        if word in ("IN", "LIKE"):
            raise ValueError("write constants after IN and LIKE, as in IN (1, 2) or LIKE 'I21%'")
        if token["kept"] or word in _KEYWORDS:
            yield token[0].upper().replace("'DAYS'", "'DAY'")
        elif token["type"]:
            if (name := token["type"].upper()) not in _TYPES:
                raise ValueError(f"cannot cast to {name:.30}; use DATE, INTEGER or DOUBLE")
            yield f"{token['colons'] or 'AS'} {_TYPES[name]}"
        elif token["call"] is not None:
            if word not in _FUNCTIONS:
                hint = suggestion(word, _FUNCTIONS)
                raise ValueError(f"{word:.30} is no function that works row by row here; {hint}")
            yield word
        else:
            leaves.append(leaf := _leaf(token))
            if leaf.op in ("one_of", "like"):
                yield "<>" if token["negated"] else "="
            digits = re.fullmatch("[0-9]", token[0])  # ROUND must see its number
            yield token[0] if digits else f'"{len(leaves) - 1}"'


def _check_size(words: list[str]) -> None:
    """Refuses a large expression before Polars builds a tree that would take long to walk."""
    depth = deepest = 0
    for i, word in enumerate(words):
        depth += ("(" in word or word == "CASE") - (word in (")", "END"))
        deepest = max(depth, deepest)
        if word == "CASE" and "WHEN" not in words[i + 1 : i + 3]:
            raise ValueError("write CASE WHEN, or CASE with one column's name and then WHEN")
    doublings = words.count("BETWEEN") + words.count("NULLIF")
    if len(words) > MAX_TOKENS or deepest > _MAX_BRACKETS or doublings > _MAX_DOUBLINGS:
        raise ValueError(
            f"an expression may have {MAX_TOKENS} words and signs, {_MAX_BRACKETS} levels of "
            f"brackets, and {_MAX_DOUBLINGS} of BETWEEN and NULLIF; split it into several columns"
        )


def _tree(sql: str) -> Any:
    return json.loads(pl.sql_expr(sql).meta.serialize(format="json"))


def _number(value: int) -> Term:
    return Term("constant", value=float(value))


_HOLES = [Term("input", value=name) for name in "abcdefghij"]
_A, _B, _C = _HOLES[:3]
_FORMS: dict[str, Term] = {
    **{f"a {op} b": Term(op, (_A, _B)) for op in (*"+-*/<>=", "<=", ">=", "AND", "OR")},
    **{f"{op}(a)": Term(op, (_A,)) for op in (*_UNARY, "YEAR", "MONTH")},
    **{f"{op}(a, b)": Term(op, (_A, _B)) for op in ("LOG", "POWER")},
    **{f"{sign}{n}": _number(int(f"{sign}{n}")) for n in range(10) for sign in ("", "-", "+")},
    **{f"ROUND(a, {n})": Term("ROUND", (_A, _number(n))) for n in range(10)},
    **{
        f"{op}({', '.join(hole.value for hole in _HOLES[:n])})": Term(op, tuple(_HOLES[:n]))
        for op in _VARIADIC
        for n in range(2, len(_HOLES) + 1)
    },
    "-a": Term("-", (_number(0), _A)),
    "a <> b": Term("NOT", (Term("=", (_A, _B)),)),
    "NOT a": Term("NOT", (_A,)),
    "a IS NULL": Term("IS NULL", (_A,)),
    "a IS NOT NULL": Term("NOT", (Term("IS NULL", (_A,)),)),
    "CASE WHEN a THEN b ELSE c END": Term("if", (_A, _B, _C)),
    "NULL": _WORDS["NULL"],
    "CAST(a AS DATE)": Term("DATE", (_A,)),
    "CAST(a AS BIGINT)": Term("INTEGER", (_A,)),
    "CAST(a AS DOUBLE)": Term("DOUBLE", (_A,)),
    "DATEDIFF('DAY', a, b)": Term("-", (Term("DATE", (_B,)), Term("DATE", (_A,)))),
}


@cache
def _shapes() -> tuple[list[tuple[Any, Term]], dict[str, Any]]:
    holes = {hole.value: _tree(hole.value) for hole in _HOLES}
    return [(_tree(sql), term) for sql, term in _FORMS.items()], holes


def _fits(shape: Any, tree: Any, holes: dict[str, Any], filled: dict[str, Any]) -> bool:
    if isinstance(shape, dict):
        for name in (name for name, hole in holes.items() if hole == shape):
            return bool(filled.setdefault(name, tree) == tree)
        if not isinstance(tree, dict) or shape.keys() != tree.keys():
            return False
        shape, tree = list(shape.values()), [tree[key] for key in shape]
    if isinstance(shape, list) and isinstance(tree, list) and len(shape) == len(tree):
        return all(_fits(*pair, holes, filled) for pair in zip(shape, tree, strict=True))
    return bool(shape == tree)


def _filled(form: Term, args: dict[str, Term]) -> Term:
    if form.op == "input":
        return args[form.value]
    return Term(form.op, tuple(_filled(arg, args) for arg in form.args), form.value, form.kind)


def _term(tree: Any, known: dict[str, Term], depth: int = 0) -> Term:
    """Polars' tree as a term. `known` has the placeholders and all trees read so far."""
    if (text := json.dumps(tree)) in known:
        return known[text]
    if depth > MAX_DEPTH:
        raise ValueError(f"it is over {MAX_DEPTH} steps deep; split it into several columns")
    shapes, holes = _shapes()
    for shape, form in shapes:
        filled: dict[str, Any] = {}
        if _fits(shape, tree, holes, filled):
            args = {name: _term(arg, known, depth + 1) for name, arg in filled.items()}
            return known.setdefault(text, _filled(form, args))
    raise ValueError(_UNREADABLE)


_UNREADABLE = (
    "this is no row-by-row expression that cosilo knows; check its brackets, commas and each "
    'END, and put a column name that has a space or is an SQL word in "double" quotes'
)


def parse(text: str) -> Term:
    """An expression's tree. Every name in it is an input until `typed` has been through it."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is over {MAX_LENGTH} characters; split it into several columns")
    leaves: list[Term] = []
    _check_size(words := list(_words(text, leaves)))
    try:
        tree = _tree(" ".join(words))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, RecursionError):
        advice = (advice for habit, advice in _HABITS.items() if re.search(habit, text))
        raise ValueError(next(advice, _UNREADABLE)) from None
    return _term(tree, {json.dumps(_tree(f'"{i}"')): leaf for i, leaf in enumerate(leaves)})
