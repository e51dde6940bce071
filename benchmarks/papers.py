"""Time the four bundled papers on a real hub, each under one approval, over slow links.

    uv run python benchmarks/papers.py [PAPER ...] [--delay-ms 50] [--out DIR]

Each paper has a `cosilo up` of its own, and a process for each silo, which dials the hub through a
relay. The time is that of `cosilo run`, from its start to its results. The target is a minute.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from startup import COSILO, running

from cosilo.services.processes import Child, listen

PAPERS = ("trial", "registry", "prediction", "observational")
HOST = "127.0.0.1"


def cosilo(*words, check=True):
    done = subprocess.run([COSILO, *map(str, words)], capture_output=True, text=True)
    if check and done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def start_hub(stack, folder, delay):
    with listen(HOST, 0) as free:
        port = free.getsockname()[1]
    with listen(HOST, 0) as listener:
        stack.enter_context(Child("relay", listener, port, delay, log=folder / "relay.log"))
        address = f"{HOST}:{listener.getsockname()[1]}"
    ports = "--port", port, "--public-address", address, "--prefect-port", 0, "--mlflow-port", 0
    stack.enter_context(running("up", *ports, ready="Ready"))


def measure(paper, folder, delay, out):
    os.environ["COSILO_HOME"] = str(folder / "home")
    cosilo("init", folder, "--example", paper)
    study, silos = folder / "study.toml", sorted(folder.glob("silos/*.toml"))
    with ExitStack() as stack:
        start_hub(stack, folder, delay)
        for silo in silos:
            cosilo("silo", "join", silo, cosilo("invite", silo.stem).strip())
            stack.enter_context(running("silo", "serve", silo, ready="onnected"))
        cosilo("check", study, check=False)  # proposes it
        name = study.read_text().partition('name = "')[2].partition('"')[0]
        for silo in silos:
            cosilo("silo", "approve", silo, name, "--yes")
        began = time.perf_counter()
        result = json.loads(cosilo("run", study, "--json"))
        seconds = time.perf_counter() - began
        if out:
            cosilo("report", result["run_id"], "--out", out / paper)
    return f"| `{paper}` | {len(silos)} | {len(result['analyses'])} | {seconds:.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("papers", nargs="*", default=PAPERS)
    parser.add_argument("--delay-ms", type=float, default=50, help="each way, on every silo's link")
    parser.add_argument("--out", type=Path, help="a folder for the reports")
    args = parser.parse_args()
    plugins = str(Path(__file__).parent.absolute() / "plugins")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), plugins]))
    print("| Paper | Silos | Analyses | Seconds |\n|---|--:|--:|--:|")
    for paper in args.papers:
        with tempfile.TemporaryDirectory(prefix="cosilo-paper-") as folder:
            print(measure(paper, Path(folder), args.delay_ms / 1000, args.out), flush=True)


if __name__ == "__main__":
    main()
