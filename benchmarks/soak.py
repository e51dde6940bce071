"""Seeded faults at named steps of runs: kills, freezes, cut links, full disks and cut files.

    python benchmarks/soak.py [--faults 1000] [--seed 0]

The model is a network that has not converged, trained with SCAFFOLD, so a lost or doubled round or
a silo's lost state changes it. A run may stop only with a message that names the fault. Then the
cause is mended and the run resumed, and it must end bit for bit as an undisturbed one.

It needs Linux: it runs in namespaces of its own, where it can mount small disks and fill them.
"""

import argparse
import hashlib
import json
import os
import random
import re
import signal
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", POLARS_MAX_THREADS="1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
UNSHARE = ["setpriv", "--pdeathsig=KILL", "unshare", "-r", "--mount-proc", "--pid", "--kill-child"]
if __name__ == "__main__" and os.getpid() != 1:
    with tempfile.TemporaryDirectory(prefix="soak-") as scratch:
        command = [*UNSHARE, sys.executable, __file__, "--folder", scratch, *sys.argv[1:]]
        sys.exit(os.spawnvp(os.P_WAIT, command[0], command))

from faults.stage import SILOS, Stage, wait_until_stopped  # noqa: E402
from faults.steps import CUT_LINK, FIRST, LAST, STEPS  # noqa: E402
from sites import study_text  # noqa: E402

from cosilo.core import logs  # noqa: E402
from cosilo.flows.state.runs import all_runs  # noqa: E402
from cosilo.learning.model import Model  # noqa: E402

KINDS = ("kill", "freeze", CUT_LINK, "full disk", "cut file")
ODDS = (3, 3, 3, 1, 1)  # the last two mostly stop the run, and a resume takes longest
DEADLINE, STUCK = 15, 900  # seconds
SPACING = 2  # rounds from one fault to the next
MOST_A_RUN = 50


@dataclass
class Fault:
    kind: str
    party: str
    step: str
    chance: random.Random  # for its details
    detail: str = ""
    words: list[tuple[str, ...]] = field(default_factory=list)  # of each message that names it
    stopped: bool = False  # the run

    def __str__(self) -> str:
        return f"{self.kind} at {self.party}: {self.step} {self.detail}".strip()


def plan(rng: random.Random, count: int) -> dict[int, Fault]:
    """By the round at whose start each is laid. The first comes before all, and the last after."""
    faults, kinds = {}, rng.sample(KINDS, len(KINDS))
    for i in range(count):
        ends = FIRST if i == 0 else LAST if i == count - 1 else None
        steps = [
            (party, step)
            for party in (*SILOS, "hub", "flow")
            for step in STEPS.get(party, STEPS["silo"])
            if (step in ends if ends else step not in FIRST | LAST)
        ]
        party, step = rng.choice(steps)
        kind = kinds[i] if count <= len(KINDS) else rng.choices(KINDS, ODDS)[0]
        faults[SPACING * i] = Fault(kind, party, step, random.Random(rng.random()))
    return faults


class Soak:
    def __init__(self, stage: Stage, count: int) -> None:
        self.stage, self.struck, self.findings = stage, [], []
        self.fault: Fault | None = None
        self.mirror: dict[Path, bytes] = {}  # of the party whose file was cut
        self.free_at, self.flow = 0.0, 0  # the run's process, as of its last round
        training = f'strategy = "scaffold"\nrounds = {SPACING * count}\ndeadline = {DEADLINE}'
        training += "\nbatch_size = 64\nlearning_rate = 0.01"
        self.study = stage.folder / "soak.toml"
        self.study.write_text(study_text("soak", training, 'kind = "mlp"\ntask = "binary"'))
        stage.start("check", self.study).output()  # which proposes it
        for silo in SILOS:
            stage.type("silo", "approve", stage.file(silo), "soak", "--yes", "--accept-risk")

    def _lay(self, fault: Fault) -> None:
        self.stage.free()
        if (last := self.fault) and last not in self.struck:
            (self.stage.traps / f"{last.party}: {last.step}").unlink(missing_ok=True)
        self.fault, self.mirror = fault, {}
        (self.stage.traps / f"{fault.party}: {fault.step}").write_text(fault.kind)

    def _files(self, party: str) -> list[Path]:
        """Those that a run writes as it goes."""
        run = all_runs(self.stage.home)[-1].id
        if party not in SILOS:
            return sorted((self.stage.home.runs / run).glob("[!.]*"))
        state = self.stage.state(party)
        return sorted([*state.glob("audit.[jh]*"), *state.glob(f"runs/{run}/[!.]*")])

    def _kill(self, fault: Fault, pid: int) -> None:
        if fault.party != "flow":
            self.stage.parties[fault.party].kill()
        if fault.party == "flow" or (fault.party, fault.kind) == ("hub", "cut file"):
            os.kill(pid if fault.party == "flow" else self.flow, signal.SIGKILL)
            fault.words.append(("process died",))

    def _strike(self, fault: Fault, pid: int) -> None:
        """The process has stopped itself at the fault's step."""
        self.struck.append(fault)
        self._note(f"{fault}")
        who = fault.party if fault.party in SILOS else "coordinator"
        if fault.kind == "cut file":  # as by a power cut, which at the hub ends the run too
            if fault.party == "hub":
                os.kill(self.flow, signal.SIGSTOP)
                wait_until_stopped(self.flow)
            self.mirror = {file: file.read_bytes() for file in self._files(fault.party)}
            size = len(self.mirror[file := fault.chance.choice([*self.mirror])])
            os.truncate(file, left := int(size * max(0, fault.chance.uniform(-0.2, 1))))
            fault.detail = f"({file.name} to {left} of {size} bytes)"
            fault.words += [(file.name, "damaged"), (file.name, "was cut")]
        if fault.kind in ("kill", "cut file"):
            self._kill(fault, pid)
            return
        if fault.kind == "freeze":
            is_long = fault.chance.random() < 0.02
            time.sleep(seconds := DEADLINE + 3 if is_long else fault.chance.uniform(0, 0.5))
            fault.detail = f"({seconds:.1f} s)"
            fault.words += [("no answer from", fault.party)] * is_long
        elif fault.kind == "full disk":
            self.stage.fill(fault.party)
            self.free_at = time.monotonic() + 5
            fault.words.append((who, "disk", "is full"))
        os.kill(pid, signal.SIGCONT)

    def _mend(self, message: str) -> None:
        """As operators would: free the disk, or put the files back from a mirror."""
        fault = self.fault
        self._note(f"  {fault}\n  {message}")
        if fault and any(all(word in message for word in words) for words in fault.words):
            fault.stopped = True
        else:
            self._find(f"After {fault}, the message is: {message}")
        self.stage.free()
        if fault and self.mirror and "process died" not in message:
            if fault.party in SILOS:
                self.stage.parties[fault.party].kill()
            for file, content in self.mirror.items():
                file.write_bytes(content)

    def _note(self, text: str) -> None:
        logs.append(self.stage.folder / "faults.log", text)

    def _find(self, text: str) -> None:
        self.findings.append(text)
        print("FINDING", text, flush=True)

    def run(self, faults: dict[int, Fault]) -> str | None:
        """Gives the run's id, once it has finished."""
        stage, known = self.stage, {run.id for run in all_runs(self.stage.home)}
        self.fault, id, tries, moved = None, None, 0, time.monotonic()
        for number, fault in faults.items():
            if number == 0:
                self._lay(fault)
            else:
                (stage.traps / f"round {number}").touch()
        command = stage.start("run", self.study)
        while tries < 4:
            time.sleep(0.01)
            stage.restart_the_dead()
            if self.free_at and time.monotonic() > self.free_at:
                stage.free()
                self.free_at = 0
            for sprung in (stage.traps / "sprung").iterdir():
                sprung.unlink()
                pid, _, name = sprung.name.partition(" ")
                wait_until_stopped(int(pid))
                id = id or all_runs(stage.home)[-1].id
                if name.startswith("round"):
                    self._lay(faults[int(name.split()[1])])
                    self.flow = int(pid)
                    os.kill(self.flow, signal.SIGCONT)
                else:
                    self._strike(self.fault, int(pid))
                tries, moved = 0, time.monotonic()
            if time.monotonic() > moved + STUCK:
                command.kill()
            if command.has_ended():
                id = id or next((r.id for r in all_runs(stage.home) if r.id not in known), "")
                if command.code == 0:
                    if refusal := re.search(".*did not take the model.*", command.output()):
                        self._mend(refusal[0])
                        stage.restart_the_dead()
                    break
                self._mend(command.output().rpartition("\nError: ")[2].strip()[-600:])
                command, tries, moved = stage.start("resume", id), tries + 1, time.monotonic()
        command.kill()
        stage.free()
        for trap in (each for each in stage.traps.iterdir() if each.is_file()):
            trap.unlink()
        return id if command.code == 0 else None

    def outcome(self, id: str) -> dict[str, object]:
        """Each silo's model with its private state, the scores, and the run in MLflow."""
        found: dict[str, object] = {}
        for silo in SILOS:
            file = self.stage.state(silo) / "models" / "soak" / f"{id}.safetensors"
            for _ in range(600):  # one that was away is sent it when it is back
                if not file.exists():
                    time.sleep(0.1)
            with suppress(FileNotFoundError):
                arrays = Model.from_bytes(file.read_bytes()).arrays
                found[silo] = {name: array.tobytes() for name, array in arrays.items()}
        result = json.loads(self.stage.home.result(id).read_text())["analyses"]["soak"]
        with closing(sqlite3.connect(self.stage.home.path / "mlflow.db")) as store:
            query = "select status, (select count(*) from model_versions where run_id = :id) "
            query += "from runs where run_uuid = :id"
            found["MLflow"] = store.execute(query, {"id": id}).fetchall()
        return found | {"scores": result["outcome"]["metrics"], "rounds": result["rounds"]}

    def _breaks_only_at_cuts(self, silo: str) -> bool:
        lines = (self.stage.state(silo) / "audit.jsonl").read_bytes().splitlines(keepends=True)
        return all(
            hashlib.sha256(lines[i - 1]).hexdigest().encode() in lines[i]
            or b"found the log cut" in b"".join(lines[i : i + 2])  # after a torn line
            for i in range(1, len(lines))
        )

    def check_logs(self, faults: list[Fault]) -> None:
        """Each is intact, or reports a cut that was never mended and is then put aside."""
        cut = {each.party for each in faults if "audit.jsonl" in each.detail and not each.stopped}
        for silo in SILOS:
            log = self.stage.start("silo", "log", file := self.stage.file(silo)).output()
            if silo in cut and "was changed or cut" in log and self._breaks_only_at_cuts(silo):
                aside = file.with_name(f"audit-{len(self.struck)}.jsonl")
                self.stage.type("silo", "archive", file, aside)
            elif "intact" not in log:
                self._find(log[-400:])


def main(folder: Path, total: int, seed: int) -> int:
    count = min(total, MOST_A_RUN)
    soak = Soak(Stage(folder), count)
    undisturbed, runs = soak.outcome(soak.run({})), 0
    while (left := total - len(soak.struck)) > 0:
        faults = plan(random.Random(f"{seed} {(runs := runs + 1)}"), count if left > 1 else 2)
        found = soak.outcome(id) if (id := soak.run(faults)) else {}
        soak.check_logs([*faults.values()])
        if differing := [part for part in undisturbed if found.get(part) != undisturbed[part]]:
            soak._find(f"Run {runs} differs in {differing}." if id else f"Run {runs} did not end.")
        print(f"run {runs}: {len(soak.struck)} faults, {len(soak.findings)} findings", flush=True)
    struck = Counter(fault.kind for fault in soak.struck)
    stopped = Counter(fault.kind for fault in soak.struck if fault.stopped)
    print("\n| Fault | Struck | The run went on | It stopped, named the cause, and was resumed |")
    print("|---|---|---|---|")
    for kind in KINDS:
        print(f"| {kind} | {struck[kind]} | {struck[kind] - stopped[kind]} | {stopped[kind]} |")
    steps = {(fault.party in SILOS or fault.party, fault.step) for fault in soak.struck}
    print(f"\n{len(soak.struck)} faults at {len(steps)} steps, in {runs} runs.")
    print(*soak.findings or ["Each run ended bit for bit as the undisturbed one."], sep="\n")
    return bool(soak.findings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="An empty one, to keep the logs in.")
    options = parser.parse_args()
    sys.exit(main(options.folder, options.faults, options.seed))
