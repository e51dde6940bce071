"""Time a round with no learning in it, through the real path, and print one JSON line.

    uv run python benchmarks/round.py --silos 4 --params 1e6 --rounds 20

Prefect, MLflow, mutual TLS, masks, audit logs and checkpoints are all on, with one process a silo.
A round runs from the end of one aggregate task's work to the end of the next.
"""

import argparse
import contextlib
import json
import os
import statistics
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
from plugins.workload import step

from cosilo.flows.state.home import Home
from cosilo.learning.method.study import Study
from cosilo.services import rehearsal
from cosilo.services.launch import launch
from cosilo.services.processes import Child, listen

ROLES = {"flows.job": "flow", "hub.server": "hub", "prefect.server": "prefect", "worker": "silos"}


class Meter(threading.Thread):
    """Memory and processor time, by role."""

    def __init__(self):
        super().__init__(daemon=True)
        self.roles, self.peak_total = {}, 0

    def processes(self):
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                words = " ".join(child.cmdline()[:5])
                if role := next((role for key, role in ROLES.items() if key in words), None):
                    self.roles[child] = role

    def read(self, measure):
        found = dict.fromkeys(ROLES.values(), 0.0)
        for process, role in list(self.roles.items()):
            with contextlib.suppress(psutil.Error, OSError):
                found[role] += measure(process)
        return found

    def memory(self):
        return self.read(lambda process: process.memory_info().rss / 1e6)

    def peak_memory(self):
        def high_water(process):
            status = Path(f"/proc/{process.pid}/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

        return self.read(high_water)

    def cpu(self):
        return self.read(lambda process: sum(process.cpu_times()[:2]))

    def run(self):
        while True:
            self.peak_total = max(self.peak_total, sum(self.memory().values()))
            time.sleep(0.5)


def slow_links(stack, folder, *link):
    """Point the rehearsal's invitations at a relay in front of its hub."""

    class Enrolment(rehearsal.Enrolment):
        def announce(self, host, port):
            with listen(host, 0) as listener:
                stack.enter_context(Child("relay", listener, port, *link, log=folder / "relay"))
                super().announce(host, listener.getsockname()[1])

    rehearsal.Enrolment = Enrolment


def write_silos(folder, counts):
    folder.mkdir()
    for i, count in enumerate(counts):
        (folder / f"{i}.csv").write_text("step\n" + f"{step(i)}\n" * count)
        (folder / f"{i}.toml").write_text(
            f'name = "silo-{i:03}"\n[tables.rows]\npath = "{i}.csv"\n'
            '[policy]\nmin_rows = 1\npackages = ["workload"]\n'
        )


def measure(args, folder):
    counts = [100 + 10 * i for i in range(args.silos)]
    write_silos(folder / "silos", counts)
    model = {"kind": "custom", "package": "workload:Drift", "settings": {"params": args.params}}
    training = {"rounds": args.rounds, "quorum": args.quorum, "bits": args.bits}
    study = Study(name="overhead", table="rows", model=model, training=training)
    meter, rounds, marks, sampled = Meter(), [], {}, {}

    def on_event(event):
        if event.event == "started":
            meter.processes()
            marks["idle"] = meter.memory()
        elif event.event == "round" and event.number:
            rounds.append(event)
            if event.number in (1, args.rounds):
                marks[event.number] = meter.cpu()
                marks["peak"] = meter.peak_memory()
            if event.number in (100, args.rounds // 10, args.rounds // 2, args.rounds):
                sampled[event.number] = {k: round(v) for k, v in meter.memory().items()}

    meter.start()
    launched = time.time()
    workers = args.workers or args.silos
    result = launch(
        Home(folder / "home"), lambda: study, folder / "silos", on_event, workers=workers
    )
    ended = time.time()
    seconds = [b.time - a.time for a, b in pairwise(rounds)]
    drift = args.rounds * np.average([step(i) for i in range(args.silos)], weights=counts)
    above_idle = sum(marks["peak"][role] - marks["idle"][role] for role in ("flow", "hub"))
    return {
        **vars(args),
        "median_round_s": round(statistics.median(seconds), 4) if seconds else None,
        "mean_round_s": round(statistics.mean(seconds), 4) if seconds else None,
        "launch_to_first_round_s": round(rounds[0].time - launched, 2),
        "last_round_to_exit_s": round(ended - rounds[-1].time, 2),
        "upload_bytes_per_param": round(
            rounds[len(rounds) // 2].facts["upload_bytes"] / args.silos / args.params, 4
        ),
        "max_abs_error": max(abs(move - drift) for move in result.metrics.values()),
        "cpu_ms_per_round": {
            role: round(
                1000 * (marks[args.rounds][role] - marks[1][role]) / max(len(seconds), 1), 1
            )
            for role in ROLES.values()
        },
        "peak_total_rss_mb": round(meter.peak_total),
        "coordinator_peak_above_idle_mb": round(above_idle),
        "coordinator_model_copies": round(above_idle / (4e-6 * args.params), 1),
        "rss_mb_by_round": sampled,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--silos", type=int, default=4)
    parser.add_argument("--params", type=lambda text: int(float(text)), default=1000)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--quorum", type=int, help="below --silos, dropout recovery is on")
    parser.add_argument("--bits", type=int, default=32, help="a parameter, on the wire")
    parser.add_argument("--workers", type=int, help="processes that the silos share")
    parser.add_argument("--delay-ms", type=float, default=0, help="each way, on every silo's link")
    parser.add_argument("--mbit", type=float, help="a second, each way, on every silo's link")
    args = parser.parse_args()
    paths = os.getenv("PYTHONPATH"), str(Path(__file__).parent.absolute() / "plugins")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cosilo-round-")))
        if args.delay_ms or args.mbit:
            slow_links(stack, folder, args.delay_ms / 1000, args.mbit or "inf")
        print(json.dumps(measure(args, folder)))


if __name__ == "__main__":
    main()
