"""Random sequences of studies, audited with code that shares nothing with the product's."""

import itertools
import os

import numpy as np
import polars as pl
import pytest
from consortium import Archives
from scipy.linalg import orth

from cosilo.core.errors import CosiloError

LEVELS = {"sex": ["m", "f"], "stage": ["a", "b", "c"]}
SEEDS = range(int(os.environ.get("COSILO_SEQUENCES", 0))) or (1, 5, 26, 30)
NUMBERS = ["age", "cd4"]


def arrivals(rng, ids, silo, count):
    def some_missing(values):
        return pl.Series(values).scatter(np.flatnonzero(rng.random(count) < 0.004), None)

    columns = {name: some_missing(rng.choice(levels, count)) for name, levels in LEVELS.items()}
    columns |= {name: some_missing(rng.normal(60, 10, count).round(3)) for name in NUMBERS}
    columns |= {"id": pl.Series([next(ids) for _ in range(count)], dtype=pl.Int64)}
    return pl.DataFrame(columns).with_columns(died=rng.integers(0, 2, count), site=pl.lit(silo))


def drawn_study(rng, silos, pooled):
    """Its text, and the features of each analysis."""
    filters = [
        lambda: "",
        lambda: "",
        lambda: f"where.age.max = {rng.choice([65, 65.05, 65.2, 66, 80])}",
        lambda: f"where.age.above = {rng.choice([65, 65.1, 50])}",
        lambda: f"where.id.none_of = {rng.choice(pooled['id'], rng.integers(1, 7)).tolist()}",
        lambda: f"where.sex = '{rng.choice(LEVELS['sex'])}'",
        lambda: f"where.site.none_of = ['{rng.choice(silos)}']",
    ]
    members = silos if rng.random() < 0.85 else sorted(rng.permutation(silos)[1:].tolist())
    text = f"silos = {members}\n[features]\n"
    text += "".join(f"{name} = {LEVELS.get(name, 'number')!r}\n" for name in (*LEVELS, *NUMBERS))
    features = {}
    for name in ("x", "y")[: rng.integers(1, 3)]:
        where = filters[rng.integers(len(filters))]()
        own = [f for f in (*LEVELS, *NUMBERS) if rng.random() < 0.6 and f"where.{f} =" not in where]
        model = rng.choice(["kind = 'describe'", "kind = 'linear', target = 'died'"])
        features[name] = own = own or ["cd4"]
        text += f"[analyses.{name}]\nfeatures = {own}\nmodel = {{ {model} }}\n{where}\n"
    return text, features


def published(fit, features, cohort):
    """The weight of each patient in each sum that the result gives, by their id."""
    assert fit.outcome.rows == cohort.height
    table = fit.outcome.tables.get("table_1")
    shown = {(r["feature"], r["level"], r["statistic"]): r["overall"] for r in table or ()}
    sums = [pl.lit(1.0)]
    for name in features:
        cells = {level: pl.col(name).eq_missing(level) for level in LEVELS.get(name, ())}
        cells["(missing)"] = pl.col(name).is_null()
        sums += [
            e for level, e in cells.items() if shown.get((name, level, "count")) != "suppressed"
        ]
        if name in NUMBERS:
            # Without the count of its known values, a mean is that of all rows with it put in.
            hidden = shown.get((name, None, "count")) == "suppressed"
            sums.append(pl.col(name).fill_null(pl.col(name).mean() if hidden else 0))
    sums += [] if table else [pl.col("died")]
    weights = cohort.select("id", *(e.cast(pl.Float64).alias(str(i)) for i, e in enumerate(sums)))
    return weights["id"].to_numpy(), weights.drop("id").to_numpy()


def audit(releases, pooled):
    """Fails if a combination of all the sums is one patient's, or one silo's whole cohort."""
    columns, sites = [], pooled.sort("id")["site"].to_numpy()
    for ids, weights in releases:
        columns.append(np.zeros((pooled.height, weights.shape[1])))
        columns[-1][ids] = weights
    z = np.hstack(columns)
    span = orth(z / np.maximum(np.linalg.norm(z, axis=0), 1e-9), rcond=1e-9)
    assert (span**2).sum(axis=1).max() < 0.95
    for silo, column in itertools.product(np.unique(sites), z.T):
        own = column * (sites == silo)
        if np.count_nonzero(own) > 10:
            assert np.linalg.norm(own - span @ (span.T @ own)) > 1e-6 * np.linalg.norm(own)


def sequence(seed, folder, checked=True):
    """How many studies ran, had patients left out, and were refused."""
    rng, ids, silos = np.random.default_rng(seed), itertools.count(), [f"h{i}" for i in range(4)]
    frames = {silo: arrivals(rng, ids, silo, int(rng.integers(60, 120))) for silo in silos}
    consortium, releases, endings = Archives(folder, frames), [], np.zeros(3, int)
    for _ in range(rng.integers(6, 11)):
        if rng.random() < 0.4:
            most = rng.choice([2, 2, 4, 30])
            for silo in silos:
                frames[silo] = frames[silo].vstack(arrivals(rng, ids, silo, rng.integers(most)))
            consortium.write(frames)
        pooled = pl.concat(frames.values())
        text, features = drawn_study(rng, silos, pooled)
        try:
            fits = consortium.run(text, min_cell=5 if checked else 1)
        except CosiloError:
            endings[2] += 1
            continue
        for name, own in features.items():
            used = [frames[s][r[f"s.{name}"].train["__row__"]] for s, r in consortium.rows.items()]
            releases.append(published(fits[name], own, pl.concat(used)))
        endings[int("left out of every" in "".join(fits["x"].outcome.notes))] += 1
        audit(releases, pooled)
    return endings


def test_no_combination_of_all_releases_isolates_a_patient_or_a_silo(tmp_path):
    ran, left_out, refused = sum(sequence(seed, tmp_path / str(seed)) for seed in SEEDS)
    assert min(ran, left_out, refused) >= 3


def test_the_audit_finds_leaks_once_the_checks_are_off(tmp_path):
    with pytest.raises(AssertionError, match=r"0\.95|1e-06"):
        sequence(0, tmp_path, checked=False)
