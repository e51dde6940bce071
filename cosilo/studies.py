"""Reading a study's file."""

from pathlib import Path

from .core.errors import CosiloError
from .core.settings import validate
from .core.toml import MAX_FILE_BYTES, read_text, read_toml
from .learning.driver import Procedure
from .learning.method import Agreement
from .learning.method.interface import method_for
from .learning.method.study import Study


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
        for analysis in study.parts().values():
            Procedure(method_for(analysis, Agreement(silos=3, quorum=3)))
    except CosiloError as error:
        raise CosiloError(f"{file}: {error}") from None
    return study
