"""Writes reference.md from the schema: `uv run python docs/make_reference.py`."""

import json
import types
import typing
from datetime import date
from pathlib import Path

from pydantic import BaseModel

from cosilo.learning.cells.columns import Condition, Feature
from cosilo.learning.method import study
from cosilo.learning.method.kinds import KINDS, method_class
from cosilo.learning.method.protocol import StudyProtocol
from cosilo.learning.weighting.options import Propensity
from cosilo.silos import config, source

PAGE = Path(__file__).with_name("reference.md")
WORDS = {
    date: "date",
    str: "text",
    int: "integer",
    float: "number",
    bool: "true or false",
    dict: "table",
}
FAMILIES = {
    "every regression": ["linear", "logistic", "poisson", "negative_binomial", "ordinal", "cox"],
    "trees and networks": ["trees", "mlp", "torch", "image", "text"],
}


def type_of(annotation):
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return type_of(parts[0])
    if origin is typing.Literal:
        return ", ".join(f"`{json.dumps(part)}`" for part in parts)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(type_of(p) for p in parts if p is not types.NoneType))
    if origin in (tuple, list):
        return "list"
    return WORDS.get(origin or annotation, "table")


def rows_of(settings):
    rows = []
    for key, field in settings.model_fields.items():
        default = "required" if field.is_required() else ""
        if not (
            default or isinstance(field.default, BaseModel) or field.default in (None, (), {}, "")
        ):
            default = f"`{json.dumps(field.default)}`"
        cells = [f"`{key}`", type_of(field.annotation), default, field.description]
        if key != "kind":
            rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return rows


def table(title, rows, remark=""):
    head = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    return "\n\n".join(filter(None, [f"### {title}", remark, "\n".join(head + rows) * bool(rows)]))


def section(title, settings):
    return table(title, rows_of(settings))


def model_sections():
    """A section for each kind. A family's shared keys are listed once, before its first kind."""
    rows = {
        kind: [row for row in rows_of(method_class(kind).Options) if not is_refused(kind, row)]
        for kind in KINDS
    }
    for kind, own in rows.items():
        remark = ""
        for family, kinds in FAMILIES.items():
            shared = [row for row in rows[kinds[0]] if all(row in rows[each] for each in kinds)]
            if kind == kinds[0]:
                names = ", ".join(f"`{each}`" for each in kinds)
                yield table(f"`[model]` of {family}", shared, f"These keys are for {names}.")
            if kind in kinds:
                own = [row for row in own if row not in shared]
                anchor = f"model-of-{family.replace(' ', '-')}"
                remark = f"It has the keys of [{family}](#{anchor}){', and these' * bool(own)}."
        yield table(f'`[model]` with `kind = "{kind}"`', own, remark)


def is_refused(kind, row):
    """A negative binomial model shares the Poisson model's schema, but takes no `site`."""
    return kind == "negative_binomial" and row.startswith("| `site`")


def page():
    parts = [
        "# Every key",
        "Generated from the schema by `docs/make_reference.py`. An unknown key is an error.",
        "## A study's file",
        section("Top level", study.Study),
        section("`[features]`: one column, written as a table", Feature),
        section("`[where]`: one column, written as a table", Condition),
        section("`[training]`", study.Training),
        section("`[validation]`", study.Folds),
        section("`[search]`", study.Grid),
        section("`[privacy]`", study.Privacy),
        section("`[schedule]`", study.Schedule),
        section("`[protocol]`", StudyProtocol),
        section("`[analyses.NAME]`", study.NamedAnalysis),
        *model_sections(),
        section("`propensity` in `[model]`", Propensity),
        "## A silo's file",
        section("Top level", config.SiloConfig),
        section("`[tables.NAME]`", source.Source),
        section("`scale`: one column, written as a table", source.Scale),
        section("`budget`", source.Budget),
        section("`[policy]`", config.Policy),
        section("`[policy.auto_approve]`", config.AutoApproval),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
