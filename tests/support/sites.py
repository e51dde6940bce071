"""Silo files and studies to test with."""

import numpy as np
import polars as pl

LEVELS = ["good", "fair", "poor"]
FEATURES = f'[features]\nage = "number"\ndose = "number"\nhealth = {LEVELS}\n'
EVERY_YEAR = '[schedule]\ncron = "0 2 29 2 *"\ntimezone = "Europe/Paris"'


def patients(seed, count=200):
    rng = np.random.default_rng(seed)
    age, dose = rng.normal(60 + seed % 7, 10, count).round(1), rng.gamma(2, 1, count).round(3)
    health = rng.integers(0, 3, count)
    logits = 0.08 * (age - 60) - 0.6 * dose + 0.7 * health
    died = (rng.random(count) < 1 / (1 + np.exp(-logits))).astype(int)
    noise = rng.normal(size=count).round(3)
    return pl.DataFrame(
        {"age": age, "dose": dose, "health": np.array(LEVELS)[health], "noise": noise, "died": died}
    )


def write_silo(folder, name, frame, extra=""):
    """`extra` continues the table's section, and may open others."""
    folder.mkdir(parents=True, exist_ok=True)
    frame.write_csv(folder / f"{name}.csv")
    file = folder / f"{name}.toml"
    file.write_text(f'name = "{name}"\n[tables.patients]\npath = "{name}.csv"\n{extra}\n')
    return file


def study_text(name, training="", model='kind = "logistic"', top="", features=FEATURES, more=""):
    return (
        f'name = "{name}"\ntable = "patients"\n{top}\n{features}'
        f'[model]\n{model}\ntarget = "died"\n[training]\n{training}\n{more}\n'
    )
