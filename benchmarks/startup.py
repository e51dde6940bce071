"""How long the command line keeps a user waiting, beside what it is measured against.

uv run python benchmarks/startup.py [--peers PEERS --flower FLOWER_PYTHON]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

COSILO = Path(sys.executable).with_name("cosilo")
QUIET = {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
ONE_TASK = """
from prefect import flow, task
@task
def one(): return 1
@flow
def only(): return one()
only()
"""


def seconds(*command, **env):
    began = time.perf_counter()
    env = os.environ | QUIET | {key: str(value) for key, value in env.items()}
    subprocess.run([str(word) for word in command], check=True, capture_output=True, env=env)
    return time.perf_counter() - began


def median(measure, repeats=3):
    return statistics.median(measure(i) for i in range(repeats))


@contextmanager
def running(*words, ready, **env):
    env = os.environ | {key: str(value) for key, value in env.items()}
    command = [str(word) for word in (COSILO, *words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            next(line for line in process.stdout if ready in line)
            yield
        finally:
            process.terminate()


def up(home):
    ports = "--port", 0, "--prefect-port", 0, "--mlflow-port", 0
    return running("up", *ports, ready="Ready", COSILO_HOME=home)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--flower")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        study, silos = folder / "study.toml", folder / "silos"
        seconds(COSILO, "init", folder)
        print(f"cosilo --help      {median(lambda _: seconds(COSILO, '--help'), 5):.2f} s")
        check = COSILO, "silo", "check", silos / "dayton.toml"
        print(f"cosilo silo check  {median(lambda _: seconds(*check), 5):.2f} s")

        (folder / "one.py").write_text(ONE_TASK)
        flow = median(
            lambda i: seconds(sys.executable, folder / "one.py", PREFECT_HOME=folder / f"p{i}")
        )
        demo = median(lambda i: seconds(COSILO, "demo", COSILO_HOME=folder / f"h{i}"))
        print(f"demo, empty home   {demo:.1f} s; one-task flow {flow:.1f} s; {demo / flow:.2f}x")

        four = 'silos = ["dayton", "seattle", "franklin", "charleston"]\n'
        study.write_text(four + study.read_text().partition("[training]")[0])
        with up(home := folder / "up"):
            newton = median(
                lambda _: seconds(COSILO, "run", study, "--silos", silos, COSILO_HOME=home)
            )
        print(f"Newton study, with `cosilo up`  {newton:.1f} s")
    if args.flower:
        command = [args.flower, args.peers / "flower_round.py", "--mode", "deploy", "--rounds", "1"]
        first = json.loads(subprocess.check_output(command))["launch_to_first_round_s"]
        print(f"Flower deploy, to its first round  {first:.1f} s; ours is {newton / first:.2f}x")


if __name__ == "__main__":
    main()
