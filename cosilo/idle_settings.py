"""Settings of a study's file that no analysis reads.

They are refused here and not in the study's schema, so that studies already approved still open.
"""

from .core.errors import CosiloError
from .learning.cells.columns import Feature
from .learning.cells.derived.derivation import names_in
from .learning.method import Method, Predictor
from .learning.method.study import Study, Training
from .learning.methods.descriptive.describe import Describe
from .learning.methods.descriptive.kaplan_meier import Survival
from .learning.methods.regression.regression import Regression


def _reads(method: Method, name: str, key: str, feature: Feature) -> bool:
    """Whether this key of one of its columns has any effect on the method."""
    if method.analysis.model.kind == "custom":
        return key == "missing" or key in method.feature_keys
    if any(name in part.analysis.features for part in method.parts):  # a propensity model
        return key != "grid"
    if isinstance(method, Survival) and key != "missing":
        return key == "grid" and name == method.options.time and not method.options.grid
    if name not in (column.name for column in method.features()):
        return key == "missing" and feature.missing == "drop"  # as an outcome always is
    if key == "missing":
        return feature.missing != "impute" or not isinstance(method, Describe | Survival)
    return key in method.feature_keys


def _check_features(study: Study, methods: list[Method]) -> None:
    read = [{column.name for column in method.columns()} for method in methods]
    inputs = {column.name for method in methods for column in method.derivation.leaves.values()}
    for name in study.inputs.keys() - inputs:
        raise CosiloError(f"inputs.{name}: no derived column uses it. Remove it.")
    for name, feature in study.features.items():
        readers = [
            method
            for method, names in zip(methods, read, strict=True)
            if name in method.analysis.features and name in names
        ]
        if not readers and not (name in inputs and (feature.levels or feature.type == "text")):
            curves = any(isinstance(m, Survival) and name in m.analysis.features for m in methods)
            use = "name it as by, for a curve a level" if curves else "list it in one"
            raise CosiloError(f"features.{name}: no analysis uses it. Remove it, or {use}.")
        for key in (*Method.feature_keys, "missing"):
            if getattr(feature, key) and not any(_reads(m, name, key, feature) for m in readers):
                method = (readers or methods)[0]
                role = "an outcome of " * any(c.name == name for c in method.outcomes())
                raise CosiloError(
                    f"features.{name}: {key} has no effect on {role}kind "
                    f"{method.analysis.model.kind!r}. Remove it."
                )


def _check_derived(study: Study, methods: list[Method]) -> None:
    used = {name for method in methods for name in method.derivation.terms}
    for name, text in reversed(methods[0].analysis.derive.items()):
        if name in used:
            used |= names_in({name: text})
        elif name in study.derive:
            raise CosiloError(
                f"derive.{name}: no analysis uses it. Remove it, or list it under [features]."
            )


def _check_training(study: Study, methods: list[Method]) -> None:
    tables = [(f"analyses.{name}.", named.training) for name, named in study.analyses.items()]
    tables = tables or [("", None)]
    sharing = [m for m, (_, own) in zip(methods, tables, strict=True) if not own]
    if study.analyses and not any(method.training == study.training for method in sharing):
        for key, setting in Training.model_fields.items():
            if (
                key not in ("quorum", "deadline")
                and getattr(study.training, key) != setting.default
            ):
                raise CosiloError(
                    f"[training] {key} has no effect: each analysis has a training table of its "
                    "own, or trains nothing. Remove it, or move it to the analysis that it is for."
                )
    for method, (prefix, own) in zip(methods, tables, strict=True):
        trained = [method] if own else sharing
        if method.training.all_rows and not any(isinstance(m, Predictor) for m in trained):
            raise CosiloError(
                f"{prefix}training: all_rows has no effect, since tables and curves use every "
                "row. Remove it."
            )
        if getattr(method.options, "imputations", 20) != 20 and not getattr(method, "imputes", 0):
            raise CosiloError(
                f"{prefix}model: imputations has no effect without the exact fit, with no ridge, "
                'and a feature that has missing = "impute". Remove it.'
            )
        exact = isinstance(method, Regression) and method.exact and not study.privacy
        if exact and getattr(method.options, "initial", None):
            raise CosiloError(
                f"{prefix}model: initial has no effect on the exact fit, which has one solution. "
                'Remove it, or set strategy = "fedavg" in [training].'
            )
    if study.training.quorum and all(sum.exact for method in methods for sum in method.listed):
        raise CosiloError(
            "[training] quorum has no effect: exact fits, tables and curves need every silo. "
            "Remove it, or list fewer silos."
        )


def _check_bounds(study: Study, methods: list[Method]) -> None:
    read = {c.name for m in methods for c in m.columns() if c.kind in ("number", "binary")}
    for name in study.privacy.bounds if study.privacy else ():
        if name not in read:
            raise CosiloError(
                f"[privacy] bounds of {name!r} have no effect, since no analysis reads it as a "
                "number. Remove them."
            )


def refuse_idle(study: Study, methods: list[Method]) -> None:
    """Refuse any setting with no effect. `methods` are those of the study's analyses, in order."""
    _check_derived(study, methods)
    _check_features(study, methods)
    _check_training(study, methods)
    _check_bounds(study, methods)
    tested = [m for m in methods if isinstance(m, Predictor) and not m.training.all_rows]
    if study.holdout and not (tested or study.protocol):  # a protocol's other studies may use it
        raise CosiloError(
            "holdout has no effect: tables, curves and models with all_rows use every row. "
            "Remove it."
        )
    if study.validation and not any(m.analysis.validation is study.validation for m in methods):
        raise CosiloError(
            "[validation] has no effect: each analysis has its own, or fits no model. Remove it."
        )
    if study.waive and not any(method.leverage_tested for method in methods):
        why = "[privacy] takes its place" if study.privacy else "it covers none of these analyses"
        raise CosiloError(
            f"waive has no effect: it sets the leverage test aside, and {why}. Remove it."
        )
    if study.schedule and study.schedule.interval and study.schedule.timezone != "UTC":
        raise CosiloError("schedule: timezone is for cron, and not for interval. Remove it.")
