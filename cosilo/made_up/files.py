"""Writing a folder of made-up silos."""

import json
from pathlib import Path

from ..core.errors import CosiloError
from ..learning.method import Agreement, Method
from ..learning.method.study import Study
from ..learning.plan import Plan
from ..silos.config import Policy
from .shapes import draw_discs
from .table import made_up_table

_SILOS, _CLIENTS = 4, 20  # the latter where whole silos are protected
_IMAGES = "made-up-images"
_MARK = "made_up"  # a column in every table


def _silo_file(name: str, study: Study, more: dict[str, object], policy: dict[str, object]) -> str:
    table = {"path": f"{name}.made-up.csv", "decimal": "."} | more
    lines = [
        f"# MADE UP by `cosilo init --from`, to rehearse {study.name}. No row is a real patient's.",
        f'name = "{name}"',
    ]
    for section, keys in ((f"tables.{_toml(study.table)}", table), ("policy", policy)):
        if keys:
            lines += [f"\n[{section}]", *(f"{key} = {_toml(value)}" for key, value in keys.items())]
    return "\n".join(lines) + "\n"


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _policy(methods: list[Method], silos: int) -> dict[str, object]:
    """What real silos would have to change in their policies too."""
    packages = sorted({code for method in methods if (code := method.analysis.model.code())})
    policy: dict[str, object] = {"packages": packages} if packages else {}
    return policy | ({"min_silos": silos} if silos < Policy().min_silos else {})


def write_silos(study: Study, folder: Path) -> tuple[int, int]:
    """Gives the number of silos and of rows. The same study always gives the same files."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise CosiloError(
            f"{folder} already exists. Name a new folder: cosilo init DIR --from STUDY.toml"
        )
    count = _CLIENTS if study.privacy and study.privacy.protect == "silo" else _SILOS
    if study.training.quorum:
        count = study.training.quorum + 1
    names = study.silos or [f"made_up_{i + 1}" for i in range(count)]
    methods = list(Plan(study, Agreement(len(names), len(names))).methods.values())
    # A network whose heads are all private learns from assays that only the silos' files name.
    assays = ["made_up_assay"] * any(getattr(m.options, "targets", None) == () for m in methods)
    table = made_up_table(study, methods, len(names), assays)
    if _MARK not in map(str.casefold, table.columns):
        table = table.with_columns(**{_MARK: True})
    folder.mkdir(parents=True, exist_ok=True)
    policy = _policy(methods, len(names))
    more: dict[str, object] = {"private": assays} if assays else {}
    if any(column.image for method in methods for column in method.columns()):
        more["files"] = _IMAGES
        draw_discs(folder / _IMAGES)
    for i, name in enumerate(names):
        table.gather_every(len(names), i).write_csv(folder / f"{name}.made-up.csv")
        (folder / f"{name}.toml").write_text(_silo_file(name, study, more, policy), "utf-8")
    return len(names), table.height
