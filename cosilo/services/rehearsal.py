"""A rehearsal: a folder's silos on this machine, over a hub of their own with real TLS."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ..core.atomic import private_folder, write_atomically
from ..core.errors import CosiloError
from ..core.settings import suggestion
from ..flows.hub.enrolment import Enrolment
from ..learning.method.study import MAX_SILOS, Study
from ..silos.config import SiloConfig
from .processes import Child, listen
from .servers import LOOPBACK


def silos_in(folder: Path, study: Study) -> list[SiloConfig]:
    """The study's members among the silo files of a folder."""
    if not folder.is_dir():
        raise CosiloError(f"There is no folder {folder}. Give --silos a folder of silo files.")
    configs: dict[str, SiloConfig] = {}
    files = sorted(file for file in folder.glob("*.toml") if not file.name.startswith("."))
    if not 0 < len(files) <= MAX_SILOS:
        raise CosiloError(f"{folder} must hold from 1 to {MAX_SILOS} silo files (*.toml).")
    for config in map(SiloConfig.load, files):
        if twin := configs.get(config.name.casefold()):
            raise CosiloError(
                f"{twin.file} and {config.file} are both named {config.name!r}. Rename one."
            )
        configs[config.name.casefold()] = config
    by_name = {config.name: config for config in configs.values()}
    for name in set(study.silos or ()) - by_name.keys():
        raise CosiloError(f"{folder} has no silo {name!r}; {suggestion(name, by_name)}")
    names = study.silos or [name for name, c in by_name.items() if study.table in c.tables]
    if not names:
        hint = suggestion(study.table, {table for c in by_name.values() for table in c.tables})
        raise CosiloError(f"No silo in {folder} offers the table {study.table!r}; {hint}")
    return [by_name[name] for name in names]


def turn_to_spend(configs: list[SiloConfig]) -> FileLock:
    """Private rehearsals take turns. Two at once could each be first at some of the silos, and
    so both spend a budget that then lets neither finish."""
    return FileLock(_state_folder(configs[0]).parent / "rehearsal.lock")


def _state_folder(config: SiloConfig) -> Path:
    try:
        return private_folder(config.home)
    except OSError as error:
        raise CosiloError(
            f"Silo {config.name} cannot keep its state in {config.home}: {error.strerror}. "
            "Copy the silo files to a folder that you can write to."
        ) from None


@dataclass(frozen=True)
class Rehearsal:
    hub: Path
    names: set[str]
    children: list[Child]

    def check(self) -> None:
        for child in self.children:
            if not child.alive:
                who = "hub" if "hub" in child.module else "silos"
                cause = child.last_words() or "it was killed, perhaps for lack of memory"
                raise CosiloError(f"The process of the rehearsal's {who} has ended: {cause}")


@contextmanager
def rehearsal(configs: list[SiloConfig], workers: int | None = None) -> Iterator[Rehearsal]:
    cores = os.cpu_count() or 1
    workers = min(len(configs), workers or cores)
    # Silos share the cores among themselves, so each gets no threads of its own for arithmetic.
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cosilo-")))
        enrolment = Enrolment(folder / "hub")
        with listen(LOOPBACK, 0) as listener:
            enrolment.announce(LOOPBACK, listener.getsockname()[1])
            log = folder / "hub.log"
            hub = Child("cosilo.flows.hub.server", enrolment.folder, listener, log=log)
        children = [stack.enter_context(hub)]
        for config in configs:
            _state_folder(config)
            token = enrolment.invite(config.name).text()
            write_atomically(folder / "silos" / config.name / "token", token.encode())
        for i in range(workers):
            files = [config.file for config in configs[i::workers]]
            log = folder / f"silos-{i}.log"
            worker = Child(
                "cosilo.silos.network.worker", folder / "silos", *files, log=log, env=threads
            )
            children.append(stack.enter_context(worker))
        yield Rehearsal(enrolment.folder, {config.name for config in configs}, children)
