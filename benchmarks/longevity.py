"""Disk and memory over many scheduled runs, with pruning on at the coordinator and at the silos.

    python benchmarks/longevity.py [RUNS]

Five studies run at once, and each run registers a network. Sizes are taken after pruning.
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from deployment import Federation, child_of, wait_for
from sites import study_text

KEPT, SAMPLES = 2, 5
STUDIES = ("one", "two", "three", "four", "five")
OFTEN = '[schedule]\ncron = "* * 29 2 *"'  # so that the approval allows as many runs a day
SERVERS = {
    "hub": "cosilo.flows.hub.server",
    "Prefect": "cosilo.flows.prefect.server",
    "MLflow": "cosilo.registry.ui",
    "worker": "cosilo.services.worker",
}


class Pruning(Federation):
    OPTIONS = ("--keep-runs", KEPT)


def size(*paths: Path) -> int:
    files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    return sum(file.stat().st_size for file in files)


def rows_in(database: Path) -> int:
    with closing(sqlite3.connect(database, timeout=60)) as store:
        tables = store.execute("select name from sqlite_master where type = 'table'").fetchall()
        return sum(store.execute(f'select count(*) from "{t}"').fetchone()[0] for (t,) in tables)


def measure(federation: Federation) -> dict[str, float]:
    home, silo = federation.home, federation.folder / "south/.cosilo/south"
    parts = {
        "runs and artifacts": size(home / "runs", home / "artifacts"),
        "MLflow's database": size(*home.glob("mlflow.db*")),
        "Prefect's database": size(*home.glob("prefect/prefect.db*")),
        "logs": size(home / "logs"),
    }
    parts["the rest of the home"] = size(home) - size(home / "prefect/ui") - sum(parts.values())
    parts["a silo's audit log"] = size(silo / "audit.jsonl")
    parts["the rest of a silo"] = size(silo) - size(silo / "audit.jsonl")
    found = {f"Disk, kB: {name}": size / 1e3 for name, size in parts.items()}
    for name, file in (("MLflow's", "mlflow.db"), ("Prefect's", "prefect/prefect.db")):
        found[f"Rows: {name} database"] = rows_in(home / file)
    processes = {name: child_of(federation.up, module) for name, module in SERVERS.items()}
    processes["`up`"] = psutil.Process(federation.up.pid)
    processes["a silo"] = psutil.Process(federation.silos["south"].pid)
    found |= {f"Memory, MB: {name}": p.memory_info().rss / 1e6 for name, p in processes.items()}
    return found | {"Open files, of all those": sum(p.num_fds() for p in processes.values())}


def closed(federation: Federation, study: str, flow_run: str) -> list[dict]:
    return [run for run in federation.runs(study) if run["flow_run"] == flow_run and run["closed"]]


def is_pruned(federation: Federation) -> bool:
    """A champion stays too."""
    return all(len(federation.runs(study)) <= KEPT + 1 for study in STUDIES)


def main(folder: Path, runs: int) -> None:
    federation, table = Pruning(folder), {}
    try:
        for file in map(federation.file, federation.NAMES):
            file.write_text(f"{file.read_text()}[policy]\nkeep_runs = {KEPT}\n")
        model = 'kind = "mlp"\ntask = "binary"'
        for name in STUDIES:
            text = study_text(name, "rounds = 1", model, "holdout = 0.3", more=OFTEN)
            federation("schedule", "add", federation.propose(text))
        for number in range(len(STUDIES), runs + 1, len(STUDIES)):
            for name, id in [(name, federation.start_in_prefect(name)) for name in STUDIES]:
                (run,) = wait_for(partial(closed, federation, name, id), 900, 0.5)
                assert run["status"] == "finished", run["reason"]
            if number % (runs // SAMPLES) == 0:
                wait_for(lambda: is_pruned(federation), 900, 1)
                table[number] = measure(federation)
                print(number, table[number], file=sys.stderr, flush=True)
    finally:
        federation.close()
    print("| After so many runs |", " | ".join(map(str, table)), "|")
    print("|---" * (len(table) + 1) + "|")
    for row in table[runs]:
        print(f"| {row} |", " | ".join(f"{each[row]:,.0f}" for each in table.values()), "|")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 200)
