"""The models that a silo has received, and how they compare with training alone."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from ...core.arrays import Arrays, nested, pack, read_arrays
from ...core.atomic import write_atomically
from ...core.errors import CosiloError
from ...core.record import Record, Unreadable
from ...core.results import Table
from ...core.settings import suggestion
from ...learning.driver import fit_here
from ...learning.evaluation.exact import metrics_here
from ...learning.evaluation.scores import gain
from ...learning.method import Predictor, Rows
from ...learning.method.agreement import ALONE
from ...learning.method.interface import method_for
from ...learning.method.study import Study
from ...learning.model import Model
from ...learning.plan import PARENT, Plan
from ...learning.training.compression import OWED
from ..approval.approvals import DAY, study_of
from ..config import SiloConfig
from ..records.journal import RunRecord, run_folder
from ..records.keys import row_key
from ..tables.parts import basis_of
from ..tables.rows import load_rows
from ..tables.trained import Holdout, Trained

_KEPT_DAYS = 30  # the hashes of a run that left no model, in case it is resumed
Both = dict[str, tuple[Predictor, Arrays]]


class Latest(Record):
    run: str
    rehearsal: bool


class Pruned(Record):
    """In the place of a model, so that it is still known if it comes back as a champion."""

    digests: dict[str, str]  # of its arrays


@dataclass(frozen=True)
class Received:
    name: str
    study: Study
    model: Model  # with this silo's private parts


def _folder(config: SiloConfig, name: str) -> Path:
    return config.home / "models" / name


def keep(config: SiloConfig, record: RunRecord, name: str, model: Model, local: Arrays) -> Model:
    local = {name: array for name, array in local.items() if name != OWED}
    whole = Model(model.analysis, model.arrays | nested("local", local))
    folder = _folder(config, name)
    write_atomically(folder / f"{record.run}.safetensors", whole.to_bytes())
    latest = Latest.read(folder / "latest.json")
    if latest is None or latest.rehearsal or not record.rehearsal:
        (latest := Latest(run=record.run, rehearsal=record.rehearsal)).write(folder / "latest.json")
    if most := config.policy.keep_runs:
        for file in _newest_first(folder, "*.safetensors")[most:]:
            if file.stem != latest.run:
                _prune(config, file)
    return whole


def _newest_first(folder: Path, pattern: str) -> list[Path]:
    """The files that match, those that were used last first."""
    return sorted(folder.glob(pattern), key=lambda file: -file.stat().st_mtime_ns)


def _digests(arrays: Arrays) -> dict[str, str]:
    return {name: blake3(array.tobytes()).hexdigest(8) for name, array in arrays.items()}


def _prune(config: SiloConfig, model: Path) -> None:
    with suppress(Unreadable):
        Pruned(digests=_digests(read_arrays(model)[0])).write(model.with_suffix(".pruned"))
    _trained_file(config, model.stem, model.parent.name).unlink(missing_ok=True)
    model.unlink()


def _trained_file(config: SiloConfig, run: str, name: str) -> Path:
    return run_folder(config.home, run) / f"trained-{name}.safetensors"


def note_training(config: SiloConfig, run: str, name: str, trained: Trained) -> None:
    hashes, about = {"train": trained.train, "test": trained.test}, {"features": trained.features}
    write_atomically(_trained_file(config, run, name), pack(hashes, {"format": 1} | about))
    for file in run_folder(config.home, "").glob("*/trained-*.safetensors"):
        model = (
            _folder(config, file.stem.removeprefix("trained-")) / f"{file.parent.name}.safetensors"
        )
        with suppress(FileNotFoundError):  # another run may be doing the same
            if not model.exists() and file.stat().st_mtime < time.time() - _KEPT_DAYS * DAY:
                file.unlink()


def pasts(config: SiloConfig, plan: Plan) -> dict[str, Trained | Holdout]:
    """What each analysis's champion was trained on here, and under `PARENT` its warm start."""
    private, found = bool(plan.study.privacy), {}
    for name, method in plan.methods.items():
        if isinstance(method, Predictor) and method.champion:
            found[name] = _training_of(config, name, method.champion[1], private)
        if name in plan.parents:  # it may be a model of any study
            found[PARENT.format(name)] = _training_of(config, "*", plan.parents[name], private)
    return {name: past for name, past in found.items() if past}


def _training_of(
    config: SiloConfig, names: str, arrays: Arrays, private: bool
) -> Trained | Holdout | None:
    """What a model was trained on here, if this silo had a part in it. `names` is a pattern.

    A private run gets no hashes, through which one patient could move those who look alike.
    """
    for file in _files_of(config, names, arrays):
        name = file.parent.name
        file.touch()  # so that a model in use is the last to be pruned
        with suppress(FileNotFoundError, Unreadable):  # the run's record is enough, if less exact
            if not private:
                found, about = read_arrays(_trained_file(config, file.stem, name))
                return Trained(about["features"], **found)
        if record := RunRecord.read(run_folder(config.home, file.stem) / "run.json"):
            study = study_of(record.proposal)
            share = None if study.parts()[name].training.all_rows else study.holdout
            return Holdout(basis_of([*map(method_for, study.parts().values())]), share)
    return None


def _files_of(config: SiloConfig, names: str, arrays: Arrays) -> Iterator[Path]:
    """Those that hold this model, or held it. A damaged one matters only if no other does."""
    wanted, fault = _digests(arrays).items(), None
    for ending in ("safetensors", "pruned"):
        for file in _newest_first(_folder(config, ""), f"{names}/*.{ending}"):
            try:
                pruned = Pruned.read(file) if ending == "pruned" else None
                own = pruned.digests if pruned else _digests(read_arrays(file)[0])
            except Unreadable as error:
                fault = Unreadable(f"{error} Or its operator can delete it.")
                continue
            if wanted <= own.items():
                yield file
    if fault:
        raise fault


def received(config: SiloConfig, name: str) -> Received:
    """The last model that this silo was sent under that name. A rehearsal's gives way."""
    names = [file.parent.name for file in _folder(config, "").glob("*/latest.json")]
    latest = Latest.read(_folder(config, name) / "latest.json") if name in names else None
    record = RunRecord.read(run_folder(config.home, latest.run) / "run.json") if latest else None
    if record is None:
        hint = suggestion(name, names) if names else "one arrives when a study's run ends"
        raise CosiloError(f"This silo has received no model {name!r}; {hint}")
    content = (_folder(config, name) / f"{record.run}.safetensors").read_bytes()
    return Received(name, study_of(record.proposal), Model.from_bytes(content))


def _both(model: Model, rows: Rows) -> Both:
    """The federated model, and one that is trained on this silo's rows alone."""
    if rows.test.is_empty():
        raise CosiloError("No rows are held out here. Set holdout in the study, or test_path.")

    def without_noise(**changes: object) -> Predictor:
        training = model.analysis.training.model_copy(update={"sample": None} | changes)
        options = model.analysis.model
        if getattr(options, "site", None):  # alone, it is one site
            options = options.model_copy(update={"site": None})
        unscored = {"risk_at": (), "treatment": None, "subgroups": ()}
        options = options.model_copy(
            update={k: v for k, v in unscored.items() if hasattr(options, k)}
        )
        plain = {"privacy": None, "training": training, "model": options}
        return Model(model.analysis.model_copy(update=plain), {}).method

    own = [Rows(rows.silo, rows.train, rows.test, private=rows.private)]
    try:
        fit, (local,) = fit_here(alone := without_noise(), own)
    except CosiloError:
        if model.analysis.training.strategy not in (None, "newton"):
            raise
        # One silo's rows often have no exact fit: a level that it lacks, a constant column.
        fit, (local,) = fit_here(alone := without_noise(strategy="fedavg", rounds=None), own)
    federated = alone if model.analysis.privacy else model.method
    return {
        "federated": (federated, model.arrays),
        "alone": (alone, fit.model | nested("local", local)),
    }


def _metrics(both: Both, rows: Rows) -> dict[str, float]:
    scores = {who: metrics_here(*model, rows.test) for who, model in both.items()}
    return {f"{who}_{metric}": v for who, found in scores.items() for metric, v in found.items()}


def gains(model: Model, rows: Rows) -> dict[str, float]:
    """Both models' metrics on this silo's held-out rows, which its policy may share."""
    return _metrics(_both(model, rows), rows)


def _by_assay(both: Both, rows: Rows) -> Table:
    federated, alone = (method.assay_scores(arrays, rows.test) for method, arrays in both.values())
    return [
        {
            "assay": assay,
            "labels": rows.test[assay].count(),
            "metric": metric,
            "federated": new,
            "alone": old,
            "gain": gain(metric, new, old),
        }
        for (assay, metric), new in federated.items()
        if (old := alone.get((assay, metric))) is not None
    ]


def compare(config: SiloConfig, name: str) -> tuple[dict[str, float], Table]:
    """For the operator: the `gains`, and those of each assay."""
    found = received(config, name)
    rows = load_rows(config, found.study, Plan(found.study, ALONE).methods, row_key(config))[name]
    counts = {"federated_test_rows": rows.test.height, "alone_test_rows": rows.test.height}
    both = _both(found.model, rows)
    return _metrics(both, rows) | counts, _by_assay(both, rows)
