"""What the leverage test costs, on four enrolled silos that remember their releases.

uv run python benchmarks/disclosure.py cost [--rows N]    a large study, with checks off and on
uv run python benchmarks/disclosure.py weekly             a year of a model on a growing table
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl
from federation import approve, enrolled
from startup import COSILO, seconds

import cosilo

COLUMNS = [f"x{i}" for i in range(20)]
SILOS = [f"s{i}" for i in range(4)]


def configure(folder, min_cell):
    for name in SILOS:
        policy = f"[policy]\nmin_cell = {min_cell}\n"
        (folder / f"{name}.toml").write_text(
            f'name = "{name}"\n[tables.t]\npath = "{name}.csv"\n{policy}'
        )


def files(folder):
    return [folder / f"{name}.toml" for name in SILOS]


def table(count, rng):
    x = rng.normal(size=(count, len(COLUMNS))).round(3)
    died = rng.logistic(size=count) < 0.5 * x[:, 0] - 0.3 * x[:, 1]
    return pl.DataFrame(x, COLUMNS).with_columns(died=died.astype(int))


def approved(folder, name, terms):
    features = "".join(f'{column} = "number"\n' for column in COLUMNS[:terms])
    model = '[model]\nkind = "logistic"\ntarget = "died"\n'
    (study := folder / f"{name}.toml").write_text(
        f'name = "{name}"\ntable = "t"\n[features]\n{features}{model}'
    )
    approve(study, name, files(folder))
    return study


def memory(folder):
    return sum(file.stat().st_size for file in folder.glob(".cosilo/*/releases/*"))


def cost(folder, rows, rng):
    for name in SILOS:
        table(rows // len(SILOS), rng).write_csv(folder / f"{name}.csv")
    with enrolled(folder, files(folder)):
        study = approved(folder, "large", len(COLUMNS))
        for label, min_cell in [("warm-up", 1), ("off", 1), ("first", 5), ("off", 1), ("again", 5)]:
            configure(folder, min_cell)
            print(f"{label}: {seconds(COSILO, 'run', study):.1f} s", flush=True)
    print(f"The memories hold {memory(folder) / 1e6:.0f} MB.")


def weekly(folder, rows, rng):
    frames = {name: table(rows // len(SILOS), rng) for name in SILOS}
    with ExitStack() as stack:
        for week in range(1, 53):
            for name, frame in frames.items():
                frame.write_csv(folder / f"{name}.csv")
            if week == 1:
                stack.enter_context(enrolled(folder, files(folder)))
                study = approved(folder, "weekly", 6)
            size, result = sum(map(len, frames.values())), cosilo.run(study, quiet=True)
            print(
                f"week {week}: {result.rows:,} of {size:,} rows, {memory(folder):,} bytes",
                flush=True,
            )
            for name, frame in frames.items():
                frames[name] = pl.concat([frame, table(round(0.02 * len(frame)), rng)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cost", "weekly"])
    parser.add_argument("--rows", type=float)
    args = parser.parse_args()
    measure, rows = {"cost": (cost, 2e6), "weekly": (weekly, 1e4)}[args.what]
    with tempfile.TemporaryDirectory() as name:
        configure(Path(name), 5)
        measure(Path(name), int(args.rows or rows), np.random.default_rng(0))


if __name__ == "__main__":
    main()
