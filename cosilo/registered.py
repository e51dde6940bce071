"""Writing a registered model into the study that validates it, so that approval binds that one."""

from typing import Any

from .core.errors import CosiloError
from .learning.cells.columns import Feature
from .learning.cells.derived.derivation import names_in
from .learning.methods.validate.options import Registered, digest_of
from .learning.model import Model


def find_model(reference: str) -> tuple[Model, str]:
    """A registered model and its versioned URI. On an analyst's machine, it is the hub's."""
    from .analyst import remote_hub

    if hub := remote_hub():
        return hub.model(reference)
    from .flows.state.home import Home
    from .registry.models.lookup import load
    from .registry.store import Store

    return load(Store(Home.default().path), reference)


def _columns(model: Model) -> dict[str, dict[str, Any]]:
    """The study's keys that say how its columns are read, without those of its filters."""
    analysis = model.analysis
    used = {column.name for column in model.method.columns()}
    features = {name: feature for name, feature in analysis.features.items() if name in used}
    for name, text in reversed(analysis.derive.items()):
        used |= names_in({name: text}) if name in used else set()
    inputs = {n: own for n, own in analysis.inputs.items() if n in used and n not in features}
    listed = {name: own for name, own in inputs.items() if isinstance(own, Feature)}
    return {
        "features": features | {name: own for name, own in listed.items() if own.merge},
        "derive": {name: text for name, text in analysis.derive.items() if name in used},
        "inputs": {
            name: own if isinstance(own, str) else own.levels or "text"
            for name, own in inputs.items()
            if isinstance(own, str) or not own.merge
        },
    }


def _same(key: str, given: Any, own: Any) -> bool:
    try:
        given = Feature.model_validate(given) if key == "features" else given
        return bool(own == (Feature(levels=given).levels if isinstance(given, list) else given))
    except ValueError:
        return False


def with_registered(study: dict[str, Any], source: str) -> dict[str, Any]:
    """Adds, to a study as it was written, the version, digest and columns of each such model."""
    analyses = [*study["analyses"].values()] if isinstance(study.get("analyses"), dict) else []
    for analysis in (each for each in analyses or [study] if isinstance(each, dict)):
        options = analysis.get("model")
        if not (isinstance(options, dict) and isinstance(options.get("registered"), str)):
            continue
        if analysis.get("features"):
            raise CosiloError(f"{source}: a registered model has its own features. Remove these.")
        try:
            model, uri = find_model(options["registered"])
        except CosiloError as error:
            raise CosiloError(f"{source}: registered: {error}") from None
        fitted = {"model": model.analysis.model, "privacy": model.analysis.privacy}
        options["registered"] = Registered(uri=uri, digest=digest_of(model.arrays), **fitted)
        for key, columns in _columns(model).items():
            if not isinstance(table := study.setdefault(key, {}), dict):
                continue
            for name in (n for n in columns if n in table and not _same(key, table[n], columns[n])):
                raise CosiloError(
                    f"{source}: {key}.{name} differs from that of {uri}. Make them the same, or "
                    "validate the model in a study of its own."
                )
            table |= columns
        if analyses:
            read = {column.name for column in model.method.columns()}
            analysis["features"] = [name for name in model.analysis.features if name in read]
    return study
