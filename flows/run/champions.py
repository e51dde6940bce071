"""Registered models that a run draws on: the champions to beat, and warm starts."""

from collections.abc import Callable

from ...core.arrays import Arrays
from ...core.errors import CosiloError
from ...learning.method import Method, Predictor
from ...learning.methods.validate.validate import Validate
from ...learning.model import Model
from ...learning.plan import PARENT, SCORED, Plan, comparable
from ...registry.models import lookup
from ...registry.store import Store
from ..state.home import Home
from ..state.runs import Run

_FREE_OPTIONS = {"ridge", "robust", "initial", "negative"}  # they leave what weights mean


def rehearsed(home: Home, store: Store, name: str, version: int) -> bool | None:
    """Whether a version comes from a rehearsal, if this home knows its run."""
    source = store.client().get_model_version(name, str(version)).run_id or ""
    run = Run.read(home.runs / source / "run.json") if source.isalnum() else None
    return None if run is None else run.is_rehearsal


def champions(
    home: Home, store: Store, plan: Plan, rehearsal: bool
) -> tuple[dict[str, Model], dict[str, int]]:
    """Those that can be scored beside the new models, and the version of each that exists.

    A rehearsal can register any coefficients, whose scores on real rows would be a query.
    """
    models, versions = {}, {}
    for name, method in plan.methods.items():
        if isinstance(method, Predictor) and (found := lookup.champion(store, name)):
            model, versions[name] = found
            alike = rehearsed(home, store, name, found[1]) in (rehearsal, None)
            if alike and comparable(model, method):
                models[name] = model
        if method.training.warm_start not in (None, "champion"):  # for its rows at each silo
            start = warm_start(store, name, method, lambda _: None)
            models[PARENT.format(name)] = Model(method.analysis, start)
        if isinstance(method, Validate) and method.registered:
            models[SCORED.format(name)] = lookup.load(store, method.registered.uri)[0]
    return models, versions


def warm_start(store: Store, name: str, method: Method, tell: Callable[[str], None]) -> Arrays:
    new, source = method.analysis, method.training.warm_start
    if source is None:
        return {}
    if source == "champion":
        if (found := lookup.champion(store, name)) is None:
            tell("There is no champion yet, so training starts afresh.")
            return {}
        source = found[1]
    reference = f"models:/{name}/{source}" if str(source).isdigit() else str(source)
    model, uri = lookup.load(store, reference)
    old = model.analysis
    same_model = old.model.model_dump(exclude=_FREE_OPTIONS) == new.model.model_dump(
        exclude=_FREE_OPTIONS
    )
    if list(old.features.items()) != list(new.features.items()) or not same_model:
        raise CosiloError(
            f"Cannot start from {uri}: its [features] or [model] differ from this study's. "
            "Make them the same, or remove warm_start."
        )
    if model.method.derivation.of(method.columns()) != method.derivation.of(method.columns()):
        raise CosiloError(
            f"Cannot start from {uri}: it derives its columns otherwise than this study. "
            "Make [derive] the same, or remove warm_start."
        )
    if (old.privacy and old.privacy.bounds) != (new.privacy and new.privacy.bounds):
        raise CosiloError(
            f"Cannot start from {uri}: both must have [privacy] with the same bounds, or neither. "
            "A model that was trained without noise would pass on what it remembers."
        )
    tell(f"Starting from {uri}.")
    return model.arrays
