"""A release with more optional keys, rolled out one machine at a time under a running schedule.

    python benchmarks/rollout.py

The hub goes first, and for a second such release last. No run may fail, and nobody approves again.
"""

import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests" / "support"))

from deployment import Federation, wait_for  # noqa: E402
from sites import study_text  # noqa: E402

PLACES = {
    "learning/method/study.py": ["    all_rows: bool", "    holdout: float", "    kind: str"],
    "silos/messages.py": ["    finished: bool", "    approved: bool"],
}


def with_key(source: Path, folder: Path, key: str) -> Path:
    shutil.copytree(source / "cosilo", folder / "cosilo", ignore=shutil.ignore_patterns("examples"))
    for file, lines in PLACES.items():
        text = (folder / "cosilo" / file).read_text()
        for line in lines:
            text = text.replace(line, f"    {key}: int = 7\n{line}", 1)
        (folder / "cosilo" / file).write_text(text)
    return folder


def restart(federation: Federation, machine: str) -> None:
    process = federation.up if machine == "hub" else federation.silos[machine]
    process.terminate()
    process.wait()
    if machine == "hub":
        federation.start_up()
        federation.wait_until_up()
    else:
        federation.serve(machine)


def await_a_new_run(federation: Federation) -> None:
    begun = len(federation.runs("steady"))
    wait_for(lambda: any(run["closed"] for run in federation.runs("steady")[begun:]), 600)


def main(folder: Path) -> None:
    federation, release = Federation(folder), ROOT
    try:
        text = study_text("steady", top="holdout = 0.3", more="[schedule]\ninterval = 10")
        federation("schedule", "add", federation.propose(text))
        await_a_new_run(federation)
        silos = federation.NAMES
        for key, order in (("first", ["hub", *silos]), ("second", [*silos, "hub"])):
            release = with_key(release, folder / key, key)
            federation.env["PYTHONPATH"] = str(release)
            for machine in order:
                restart(federation, machine)
                await_a_new_run(federation)
                ended = [run for run in federation.runs("steady") if run["closed"]]
                others = [run["reason"] for run in ended if run["status"] != "finished"]
                print(f"{key} release at {machine}: {len(ended)} runs, unfinished: {others}")
                assert not others
    finally:
        federation.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
