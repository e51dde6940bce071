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


def section(title, settings, skip=()):
    lines = [f"### {title}", "", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    for key, field in settings.model_fields.items():
        if key in skip:
            continue
        default = "required" if field.is_required() else ""
        if not (
            default or isinstance(field.default, BaseModel) or field.default in (None, (), {}, "")
        ):
            default = f"`{json.dumps(field.default)}`"
        cells = [f"`{key}`", type_of(field.annotation), default, field.description]
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def page():
    models = [
        section(f'`[model]` with `kind = "{kind}"`', method_class(kind).Options, skip=["kind"])
        for kind in KINDS
    ]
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
        *models,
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
