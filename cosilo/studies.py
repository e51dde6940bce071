"""Reading a study."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from .core.errors import CosiloError
from .core.settings import validate
from .core.toml import MAX_FILE_BYTES, read_text, read_toml
from .idle_settings import refuse_idle
from .learning.method import Agreement
from .learning.method.interface import method_for
from .learning.method.study import Study
from .learning.plan import procedures_of
from .registered import with_registered


def load_study(source: str | Path | Mapping[str, Any]) -> Study:
    """Read and check a study, from its file or from a dictionary of the same keys."""
    file = Path("The study" if isinstance(source, Mapping) else source)
    given = deepcopy(dict(source)) if isinstance(source, Mapping) else read_toml(file)
    model = given.get("model")
    if isinstance(model, dict) and isinstance(model.get("words_file"), str):
        if "words" in model:
            raise CosiloError(f"{file}: model has both words and words_file. Remove one.")
        # Silos approve the words themselves, not the name of a file that they cannot see.
        model["words"] = read_text(file.parent / model.pop("words_file")).split()
    if isinstance(model, dict) and isinstance(base := model.get("base"), str):
        is_beside = base.startswith(".") or (base and (file.parent / base).is_dir())
        model["base"] = str((file.parent / base).resolve()) if is_beside else base
    study = validate(Study, with_registered(given, str(file)), str(file))
    return checked(study, file)


def checked(study: Study, file: object) -> Study:
    """Builds its methods, which imports any package and reads any base that it names."""
    if len(study.model_dump_json()) > MAX_FILE_BYTES:
        raise CosiloError(f"{file}: a study may be at most {MAX_FILE_BYTES >> 20} MiB. Shorten it.")
    try:
        agreed = Agreement(silos=3, quorum=3)
        methods = {n: method_for(a, agreed) for n, a in study.parts().items()}
        for method in methods.values():
            procedures_of(study, method)
        refuse_idle(study, list(methods.values()))
        study.check_protocol({name: method.columns() for name, method in methods.items()})
    except CosiloError as error:
        raise CosiloError(f"{file}: {error}") from None
    return study
