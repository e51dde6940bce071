"""What the leverage test costs, on four enrolled silos that remember their releases.

uv run python benchmarks/disclosure.py cost [--rows N]    a large study, with checks off and on
uv run python benchmarks/disclosure.py weekly             a year of a model on a growing table
"""

import argparse
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import polars as pl
from kinds import COLUMNS, table
from startup import COSILO, seconds, up

import cosilo

SILOS = [f"s{i}" for i in range(4)]


def configure(folder, min_cell):
    for name in SILOS:
        policy = f"[policy]\nmin_cell = {min_cell}\n"
        (folder / f"{name}.toml").write_text(
            f'name = "{name}"\n[tables.t]\npath = "{name}.csv"\n{policy}'
        )


def command(*words):
    return subprocess.run([COSILO, *words], capture_output=True, text=True, check=False).stdout


@contextmanager
def enrolled(folder):
    os.environ["COSILO_HOME"] = str(folder / "home")
    configure(folder, 5)
    with ExitStack() as stack:
        stack.enter_context(up(folder / "home"))
        for name in SILOS:
            command(
                "silo", "join", file := folder / f"{name}.toml", command("invite", name).strip()
            )
            silo = subprocess.Popen([COSILO, "silo", "serve", file], stderr=subprocess.DEVNULL)
            stack.callback(silo.terminate)
        yield


def approved(folder, name, terms):
    features = "".join(f'{column} = "number"\n' for column in COLUMNS[:terms])
    model = '[model]\nkind = "logistic"\ntarget = "logistic"\n'
    (study := folder / f"{name}.toml").write_text(
        f'name = "{name}"\ntable = "t"\n[features]\n{features}{model}'
    )
    while any(silo.status == "away" for silo in cosilo.check(study).silos.values()):
        pass
    for silo in SILOS:
        command("silo", "approve", folder / f"{silo}.toml", name, "--yes")
    return study


def memory(folder):
    return sum(file.stat().st_size for file in folder.glob(".cosilo/*/releases/*"))


def cost(folder, rows, rng):
    for name in SILOS:
        table("logistic", rows // len(SILOS), rng).write_csv(folder / f"{name}.csv")
    with enrolled(folder):
        study = approved(folder, "large", len(COLUMNS))
        for label, min_cell in [("warm-up", 1), ("off", 1), ("first", 5), ("off", 1), ("again", 5)]:
            configure(folder, min_cell)
            print(f"{label}: {seconds(COSILO, 'run', study):.1f} s", flush=True)
    print(f"The memories hold {memory(folder) / 1e6:.0f} MB.")


def weekly(folder, rows, rng):
    frames = {name: table("logistic", rows // len(SILOS), rng) for name in SILOS}
    with ExitStack() as stack:
        for week in range(1, 53):
            for name, frame in frames.items():
                frame.write_csv(folder / f"{name}.csv")
            if week == 1:
                stack.enter_context(enrolled(folder))
                study = approved(folder, "weekly", 6)
            size, result = sum(map(len, frames.values())), cosilo.run(study, quiet=True)
            print(
                f"week {week}: {result.rows:,} of {size:,} rows, {memory(folder):,} bytes",
                flush=True,
            )
            for name, frame in frames.items():
                frames[name] = pl.concat([frame, table("logistic", round(0.02 * len(frame)), rng)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cost", "weekly"])
    parser.add_argument("--rows", type=float)
    args = parser.parse_args()
    measure, rows = {"cost": (cost, 2e6), "weekly": (weekly, 1e4)}[args.what]
    with tempfile.TemporaryDirectory() as name:
        measure(Path(name), int(args.rows or rows), np.random.default_rng(0))


if __name__ == "__main__":
    main()
