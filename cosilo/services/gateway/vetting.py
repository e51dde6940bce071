"""What an analyst's study may make the coordinator do.

A study arrives as JSON, with its words and its registered models already written into it. Two keys
still reach outside it: `package` imports code, and `base` reads a folder or downloads one.
"""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pydantic import BaseModel

from ...core.errors import CosiloError
from ...core.settings import validate
from ...flows.state.home import Home
from ...flows.state.runs import all_runs
from ...learning.method.study import Options, Study
from ...registry.store import Store
from .dry_run import dry_run


def _models_in(value: object) -> Iterator[Options]:
    """Every `[model]` at any depth, since a model that is validated brings its own."""
    if isinstance(value, Options):
        yield value
    if isinstance(value, BaseModel | dict):
        value = list(dict(value).values())
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _models_in(inner)


def _shelved_bases() -> list[str]:
    shelf = os.environ.get("COSILO_BASES")
    return sorted(each.name for each in Path(shelf).glob("*") if each.is_dir()) if shelf else []


def _check_model(model: Options, packages: Collection[str]) -> None:
    if (code := model.code()) and code not in packages:
        raise CosiloError(
            f"The package {code!r} would run at the coordinator too, who has not allowed it. Ask "
            f"them to install it, and to start `cosilo up --analyst-package {code}`."
        )
    base = getattr(model, "base", None)
    if base is not None and Path(base).name not in (known := _shelved_bases()):
        raise CosiloError(
            f"The base {base!r} is not among the coordinator's ({', '.join(known) or 'none'}). Ask "
            "them to put it in the folder that COSILO_BASES names for `cosilo up`."
        )


def _clash(name: str, other: str) -> bool:
    """The analysis `b` of the study `a` registers the model `a.b`."""
    one, two = f"{name}.".casefold(), f"{other}.".casefold()
    return one.startswith(two) or two.startswith(one)


def check_owner(home: Home, name: str, analyst: str, starting: Collection[str] = ()) -> None:
    """Whoever runs a study adds to its models, can move its champion, and holds up its runs.

    `starting` are the studies of others whose runs have no record yet.
    """
    runs, store = all_runs(home), Store(home.path)
    own = {run.name for run in runs if run.analyst == analyst}
    others = {run.name for run in runs} - own | set(starting)
    others |= {file.stem for file in home.folder("schedules").glob("*.json")}
    if store.outside:  # it may hold the models of other programs
        found = store.client().search_registered_models(f"name ILIKE '{name.partition('.')[0]}%'")
        others |= {m.name for m in found if not any(_clash(m.name, mine) for mine in own)}
    for other in (other for other in others if _clash(name, other)):
        raise CosiloError(
            f"The study {other} is somebody else's, or is scheduled. Give yours another name."
        )


def vet(home: Home, text: str, analyst: str, packages: Collection[str]) -> Study:
    study = validate(Study, text, "The study")
    for model in _models_in(study):
        _check_model(model, packages)
    check_owner(home, study.name, analyst)
    dry_run(home, study.model_dump_json())
    return study
