"""Silos with image files, and studies that run on them in this process."""

import sys
import tomllib

import numpy as np
import polars as pl
from PIL import Image

from cosilo.learning.driver import fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.study import Study
from cosilo.silos.config import SiloConfig
from cosilo.silos.tables.rows import load_rows

SITES = {"north": 0.15, "south": 0.5, "west": 0.85}  # each one's share of the class 1


def write_site(folder, name, count=30, extra=""):
    """An image of class 1 is brighter, and in its left half; its mask says where it is."""
    rng, rows = np.random.default_rng(list(SITES).index(name)), []
    (folder / name).mkdir(parents=True)
    for i in range(count):
        y = int(rng.random() < SITES[name])
        mask = np.tile(np.repeat([y, 1 - y], 4), (8, 1)).astype(np.uint8)
        Image.fromarray(mask).save(folder / name / f"mask-{i}.png")
        image = (80 + 120 * y) * mask + rng.integers(0, 50, (8, 8), np.uint8)
        Image.fromarray(image).save(folder / name / f"{i}.png")
        note = " ".join(rng.permutation([["cough", "fracture"][y], "with", "pain"]))
        rows.append((f"{i}.png", f"mask-{i}.png", note, y + rng.normal(), y))
    columns = ["scan", "mask", "note", "age", "y"]
    pl.DataFrame(rows, columns, orient="row").write_csv(folder / f"{name}.csv")
    table = f'[tables.patients]\npath = "{name}.csv"\nfiles = "{name}"\n{extra}\n'
    (folder / f"{name}.toml").write_text(f'name = "{name}"\n{table}')
    return SiloConfig.load(folder / f"{name}.toml")


def loaded(configs, text, **how):
    """A study's method, and each silo's rows."""
    study = Study.model_validate({"name": "s", "table": "patients"} | tomllib.loads(text))
    method = method_for(study.parts()["s"], Agreement(len(configs), len(configs)))
    return method, [load_rows(c, study, {"s": method}, bytes(32), **how)["s"] for c in configs]


def trained(configs, text):
    """The method, its fit, and what stays in each silo."""
    method, silos = loaded(configs, text)
    return method, *fit_here(method, silos)


def install(monkeypatch, folder, name, source):
    (folder / f"{name}.py").write_text(source)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, name, None)  # so that it is forgotten after the test
    del sys.modules[name]
