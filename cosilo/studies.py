"""Reading a study's file."""

from pathlib import Path

from .core.errors import CosiloError
from .core.settings import validate
from .core.toml import MAX_FILE_BYTES, read_text, read_toml
from .learning.method import Agreement, Method, Predictor
from .learning.method.interface import method_for
from .learning.method.study import Study
from .learning.procedure import Procedure


def _refuse_idle(study: Study, methods: list[Method]) -> None:
    """Settings that the analyses share, and that none of them reads."""
    for name, feature in study.features.items():
        readers = [method for method in methods if name in method.analysis.features]
        if not readers:
            raise CosiloError(
                f"features.{name}: no analysis uses it. Remove it, or list it in one."
            )
        for key in Method.feature_keys:
            if getattr(feature, key) and not any(key in m.feature_keys for m in readers):
                kind = readers[0].analysis.model.kind
                raise CosiloError(
                    f"features.{name}: {key} has no effect on kind {kind!r}. Remove it."
                )
    tested = [m for m in methods if isinstance(m, Predictor) and not m.training.all_rows]
    if study.holdout and not (tested or study.protocol):  # a protocol's other studies may use it
        raise CosiloError(
            "holdout has no effect: tables, curves and models with all_rows use every row. "
            "Remove it."
        )
    if study.waive and not any(method.leverage_tested for method in methods):
        why = "[privacy] takes its place" if study.privacy else "it covers none of these analyses"
        raise CosiloError(
            f"waive has no effect: it sets the leverage test aside, and {why}. Remove it."
        )
    if study.schedule and study.schedule.interval and study.schedule.timezone != "UTC":
        raise CosiloError("schedule: timezone is for cron, and not for interval. Remove it.")


def load_study(file: Path) -> Study:
    given = read_toml(file)
    model = given.get("model")
    if isinstance(model, dict) and isinstance(model.get("words_file"), str):
        if "words" in model:
            raise CosiloError(f"{file}: model has both words and words_file. Remove one.")
        # Silos approve the words themselves, not the name of a file that they cannot see.
        model["words"] = read_text(file.parent / model.pop("words_file")).split()
    study = validate(Study, given, str(file))
    if len(study.model_dump_json()) > MAX_FILE_BYTES:
        raise CosiloError(f"{file}: a study may be at most {MAX_FILE_BYTES >> 20} MiB. Shorten it.")
    try:
        agreed = Agreement(silos=3, quorum=3)
        methods = {n: Procedure(method_for(a, agreed)).method for n, a in study.parts().items()}
        _refuse_idle(study, list(methods.values()))
        study.check_protocol({name: method.columns() for name, method in methods.items()})
    except CosiloError as error:
        raise CosiloError(f"{file}: {error}") from None
    return study
