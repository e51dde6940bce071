"""What four companies gain on measured activities: a ChEMBL assay from RDKit's Contrib folder.

    python benchmarks/activities.py WORK [--seeds 3] [--floor 6] [--fingerprints-only]

Whole scaffolds are dealt to the companies, and the study holds a fifth of them out. With a floor,
each activity below it is written as a bound, such as "<6". All goes through the command line.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
from rdkit import RDConfig

from cosilo.learning.methods.multitask.fingerprints import scaffolds

SILOS = ["a", "b", "c", "d"]


def dealt(seed):
    """Each scaffold in turn goes to the company that has the fewest molecules."""
    stem = Path(RDConfig.RDContribDir, "FreeWilson/data/CHEMBL2321810")
    table = pl.read_csv(
        f"{stem}.smi", separator=" ", has_header=False, new_columns=["smiles", "Name"]
    ).join(pl.read_csv(f"{stem}_act.csv"), "Name", maintain_order="left")
    series = table.with_columns(scaffold=scaffolds(table["smiles"])).partition_by("scaffold")
    owned = [[] for _ in SILOS]
    for i in np.random.default_rng(seed).permutation(len(series)):
        min(owned, key=lambda own: sum(map(len, own))).append(series[i])
    return [pl.concat(own).select("smiles", activity="Act") for own in owned]


def cosilo(folder, *arguments):
    command = [sys.executable, "-m", "cosilo", *arguments, "--json"]
    env = os.environ | {"COSILO_HOME": str(folder / "home")}
    return json.loads(subprocess.check_output(command, env=env, cwd=folder))


def compared(folder, seed, floor, descriptors):
    (folder / "silos").mkdir(parents=True, exist_ok=True)
    for silo, table in zip(SILOS, dealt(seed), strict=True):
        known = pl.when(pl.col("activity") >= floor).then(pl.col("activity").cast(pl.String))
        table = table.with_columns(known.otherwise(pl.lit(f"<{floor}")))
        table.write_csv(folder / f"silos/{silo}.csv")
        text = f'name = "{silo}"\n[tables.t]\npath = "{silo}.csv"\n'
        (folder / f"silos/{silo}.toml").write_text(text)
    (folder / "study.toml").write_text(
        'name = "activity"\ntable = "t"\nholdout = 0.2\n[model]\nkind = "multitask"\n'
        f'targets = ["activity"]\nmeasured = ["activity"]\ndescriptors = {json.dumps(descriptors)}'
    )
    metrics = cosilo(folder, "run", "study.toml", "--silos", "silos")["metrics"]
    print(f"deal {seed}: RMSE {metrics['test_rmse']:.3f}, R2 {metrics['test_r2']:.3f}")
    for silo in SILOS:
        for row in cosilo(folder, "silo", "compare", f"silos/{silo}.toml", "activity")["assays"]:
            scores = "{federated:.3f} against {alone:.3f} alone, on {labels} held-out molecules"
            print(f"  {silo}: {scores.format(**row)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=1, help="how many deals")
    parser.add_argument("--floor", type=float, default=0)
    parser.add_argument("--fingerprints-only", action="store_true")
    given = parser.parse_args()
    for seed in range(given.seeds):
        compared(given.work.resolve() / f"{seed}", seed, given.floor, not given.fingerprints_only)
