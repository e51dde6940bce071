"""Reading a study's file."""

from pathlib import Path

from .learning.method import method_for
from .learning.phase import Terms
from .learning.settings import validate
from .learning.study import Study
from .privacy.errors import CosiloError
from .storage.toml import MAX_FILE_BYTES, read_text, read_toml


def load_study(file: Path) -> Study:
    given = read_toml(file)
    model = given.get("model")
    if isinstance(model, dict) and isinstance(model.get("words_file"), str):
        # Silos approve the words themselves, not the name of a file that they cannot see.
        model["words"] = read_text(file.parent / model.pop("words_file")).split()
    study = validate(Study, given, str(file))
    if len(study.model_dump_json()) > MAX_FILE_BYTES:
        raise CosiloError(f"{file}: a study may be at most {MAX_FILE_BYTES >> 20} MiB. Shorten it.")
    try:
        for analysis in study.parts().values():
            method_for(analysis, Terms(silos=3, quorum=3)).phases()
    except CosiloError as error:
        raise CosiloError(f"{file}: {error}") from None
    return study
