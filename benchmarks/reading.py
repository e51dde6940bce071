"""Time and memory of reading one silo's table, against Polars reading it with no checks.

    python benchmarks/reading.py [--rows N ...] [--features N] [--data FOLDER]

With `--data`, also checks that each CSV file in that folder's data sets gives the same rows when
saved with semicolons and decimal commas, gzipped, as Parquet and as Excel.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from cosilo.learning.method.interface import method_for
from cosilo.learning.method.rows import Rows
from cosilo.learning.method.study import Study
from cosilo.silos.config import SiloConfig
from cosilo.silos.tables.hashes import row_hashes
from cosilo.silos.tables.rows import load_rows

KEY = bytes(32)
CASES = {  # file, holdout
    "Parquet": ("t.parquet", None),
    "Parquet, holdout": ("t.parquet", 0.2),
    "CSV": ("t.csv", None),
    "CSV, decimal commas": ("german.csv", None),
}


def load(file: Path, features: dict[str, object], holdout: float | None, model: dict) -> Rows:
    silo = file.with_name("silo.toml")
    silo.write_text(f'name = "a"\n[tables.t]\npath = "{file.name}"\nmissing = ["?"]')
    study = Study.model_validate(
        {"name": "s", "table": "t", "holdout": holdout, "features": features, "model": model}
    )
    methods = {name: method_for(analysis) for name, analysis in study.parts().items()}
    return load_rows(SiloConfig.load(silo), study, methods, KEY)["s"]


def peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def measure(folder: Path, case: str, features: int, reader: str) -> dict[str, float]:
    name, holdout = CASES[case]
    file, german = folder / name, name.startswith("german")
    before, start = peak_bytes(), time.process_time()
    if reader == "cosilo":
        numbers = dict.fromkeys((f"x{i}" for i in range(features)), "number")
        frame = load(file, numbers, holdout, {"kind": "logistic", "target": "y"}).train
    elif file.suffix == ".parquet":
        frame = pl.read_parquet(file)
    else:
        frame = pl.read_csv(file, separator=";" if german else ",", decimal_comma=german)
    read, memory = time.process_time(), peak_bytes() - before
    row_hashes(frame, KEY)
    return {"cpu": read - start, "memory": memory, "hashing": time.process_time() - read}


def speed(rows: int, features: int, cases: list[str]) -> None:
    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.normal(size=rows).round(6) for i in range(features)}
    frame = pl.DataFrame(columns | {"y": rng.integers(0, 2, rows)})
    with tempfile.TemporaryDirectory() as folder:
        for name in {CASES[case][0] for case in cases}:
            if name.endswith("parquet"):
                frame.write_parquet(Path(folder, name))
            else:
                german = name.startswith("german")
                frame.write_csv(Path(folder, name), separator=",;"[german], decimal_comma=german)
        del frame, columns
        for case in cases:
            command = [sys.executable, __file__, "--measure", folder, case, str(features)]
            ours, bare = (
                json.loads(subprocess.check_output([*command, reader]))
                for reader in ("cosilo", "polars")
            )
            print(
                f"{rows:>10,} rows, {case:<20} {ours['cpu']:6.2f} s of CPU, "
                f"{ours['cpu'] / bare['cpu']:4.1f} x Polars; peak memory "
                f"{ours['memory'] / (8 * rows * (features + 1)):3.1f} x the values; "
                f"hashing {ours['hashing']:.2f} s"
            )


def same_in_every_format(data: Path) -> None:
    same = tried = 0
    for file in sorted(data.glob("*/*.csv")):
        frame = pl.read_csv(file, null_values=["?", "NA"], infer_schema_length=None)
        features: dict[str, object] = {}
        for column in frame:
            if column.dtype.is_numeric():
                features[column.name] = "number"
            elif 0 < len(levels := column.drop_nulls().unique()) <= 50:
                features[column.name] = levels.sort().to_list()
        if not features:
            continue
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "t.csv").write_bytes(file.read_bytes())
            (folder / "t.tsv.gz").write_bytes(
                gzip.compress(frame.write_csv(separator="\t").encode())
            )
            german = frame.write_csv(separator=";", decimal_comma=True, line_terminator="\r\n")
            (folder / "german.csv").write_bytes(f"\ufeffExport\r\n\r\n{german}".encode())
            frame.write_parquet(folder / "t.parquet")
            frame.write_excel(folder / "t.xlsx")
            clean = load(folder / "t.csv", features, 0.2, {"kind": "describe"})
            for other in ("t.tsv.gz", "german.csv", "t.parquet", "t.xlsx"):
                rows = load(folder / other, features, 0.2, {"kind": "describe"})
                agrees = rows.train.equals(clean.train) and rows.test.equals(clean.test)
                same, tried = same + agrees, tried + 1
                if not agrees:
                    print(f"{file} differs as {other}")
    print(f"{same} of {tried} saved forms give exactly the rows of their CSV file")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--features", type=int, default=50)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:  # in a process of its own, so that the peak is its own
        folder, case, features, reader = given.measure
        print(json.dumps(measure(Path(folder), case, int(features), reader)))
        return
    for rows in given.rows:
        speed(rows, given.features, given.cases)
    if given.data:
        same_in_every_format(given.data)


if __name__ == "__main__":
    main()
