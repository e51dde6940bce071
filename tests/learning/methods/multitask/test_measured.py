"""Assays that hold measurements, some of which are only bounds."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from federation import method_of, recorded
from rdkit import Chem
from rdkit.Chem import Crippen, Descriptors
from scipy import optimize, stats
from sklearn.metrics import r2_score, root_mean_squared_error

from cosilo.core.arrays import nested
from cosilo.core.errors import CosiloError, DataError
from cosilo.learning.cells.columns import Column
from cosilo.learning.cells.reader import Cells, Notation
from cosilo.learning.driver import fit_here
from cosilo.learning.method.study import Study
from cosilo.learning.methods.multitask import labels
from cosilo.learning.methods.multitask.fingerprints import DESCRIPTORS, fingerprints
from cosilo.learning.model import Model
from cosilo.silos.config import SiloConfig
from cosilo.silos.run import models
from cosilo.silos.tables.rows import load_rows

GROUPS = ["C", "CCC", "CCCCC", "O", "N", "F", "Cl", "Br", "C(=O)O", "C(=O)N", "C#N", "C(F)(F)F"]
STUDY = """
[model]
kind = "multitask"
targets = ["potency", "toxic"]
measured = ["potency"]
descriptors = true
bits = 256
hidden = 16
[training]
rounds = 10
batch_size = 16
"""


def read(cells, **notation):
    table = Cells({"a": pl.Series(cells)}, len(cells), notation=Notation(**notation))
    return table.typed([Column("a", "text", censored=True)])[0].to_list()


def test_a_bound_is_read_as_its_site_writes_numbers():
    cells = ["<5", "> 10", ">=1e2", "≤ -0.5", "6.25", "NA", None]
    assert read(cells) == ["<5.0", ">10.0", ">100.0", "<-0.5", "6.25", None, None]
    assert read([1.5, np.nan]) == ["1.5", None]
    assert read(["<1,250", "2,5"]) == ["<1.25", "2.5"]
    assert read(["99", ">99", "<0"], missing=("99", "<0")) == [None, ">99.0", None]
    assert read(["<2", "3"], scale={"a": (-2, 10)}) == [">6.0", "4.0"]
    assert read(["<2", "n.d."], recode={"a": {"<2": "1", "n.d.": ""}}) == ["1.0", None]


@pytest.mark.parametrize("cell", ["<", "<LOQ", "<<5", "5>", "<5 uM", "~5", ">1e999"])
def test_what_is_neither_a_number_nor_a_bound_is_refused(cell):
    with pytest.raises(DataError, match=r"not a number|infinite"):
        read(["6", cell])


def test_the_loss_is_least_at_scipys_estimate_from_censored_values():
    drawn = np.random.default_rng(0).normal(0.3, 0.5, 200)
    cells = pl.Series(["<0" if x < 0 else ">1" if x > 1 else str(x) for x in drawn])
    exact, (low, high) = drawn[(drawn >= 0) & (drawn <= 1)], (drawn < 0, drawn > 1)
    data = stats.CensoredData(exact, left=0 * drawn[low], right=1 + 0 * drawn[high])
    expected, coded = stats.norm.fit(data, fscale=0.5)[0], labels.coded(cells)
    least = optimize.minimize_scalar(lambda x: labels.losses(np.full(200, x), *coded).sum()).x
    level = optimize.brentq(lambda x: labels.slopes(np.full(200, x), *coded).sum(), -1e4, 1e4)
    assert [least, level] == pytest.approx([expected] * 2, abs=1e-3)


def test_descriptors_follow_the_fingerprint():
    smiles = pl.Series(["CC(=O)Oc1ccccc1C(=O)O", "C1CC"])
    matrix, readable = fingerprints(smiles, 64, descriptors=True)
    assert (matrix[:, :64] != fingerprints(smiles, 64)[0]).nnz == 0
    centers, scales = np.array([*DESCRIPTORS.values()]).T
    found = dict(
        zip(
            DESCRIPTORS,
            np.arctanh(matrix.toarray()[0, 64:] / 3) * 3 * scales + centers,
            strict=True,
        )
    )
    assert [found[n] for n in ("amw", "tpsa", "NumHBD")] == pytest.approx([180.16, 63.6, 1], 1e-3)
    assert readable.tolist() == [True, False]


def site(folder, number, measured=True):
    """Potency is in the thousands and censored at both ends; one assay is the silo's secret."""
    rng = np.random.default_rng(number)
    for name, size in (("train", 150 if number else 30), ("test", 60)):
        smiles = ["c1c({})cc({})cc1{}".format(*row) for row in rng.choice(GROUPS, (size, 3))]
        molecules = [*map(Chem.MolFromSmiles, smiles)]
        logp = np.array([*map(Crippen.MolLogP, molecules)]) + rng.normal(0, 0.2, size)
        potency = ["<1000" if x < 1 else ">4000" if x > 4 else f"{1000 * x:.0f}" for x in logp]
        secret = [
            Descriptors.MolWt(m) if measured else int(m.GetNumAtoms() > 13) for m in molecules
        ]
        table = {"smiles": smiles, "potency": potency, "toxic": 1 * (logp > 2.5), "secret": secret}
        pl.DataFrame(table).write_csv(folder / f"{name}{number}.csv")
    (file := folder / f"s{number}.toml").write_text(
        f'name = "s{number}"\n[tables.t]\npath = "train{number}.csv"\n'
        f'test_path = "test{number}.csv"\nprivate = ["secret"]\nmeasured = {["secret"] * measured}'
    )
    return SiloConfig.load(file)


def loaded(method, configs):
    study = Study.model_validate({"name": "s", "table": "t", "model": method.analysis.model})
    return [load_rows(config, study, {"s": method}, bytes(32))["s"] for config in configs]


def test_measured_and_binary_assays_train_together_and_each_ones_gain_stays_in_the_silo(tmp_path):
    method = method_of(STUDY)
    silos = loaded(method, [site(tmp_path, i, measured=i < 2) for i in range(3)])
    fit, kept = fit_here(method, silos)
    test = pl.concat(rows.test.select("smiles", "potency") for rows in silos)
    actual = test["potency"].cast(pl.Float64, strict=False)
    found = method.predict(fit.model, test)
    assert found.columns == ["prediction", "value_potency", "probability_toxic"]
    pair = actual.drop_nulls(), found["prediction"].filter(actual.is_not_null())
    metrics, (row,) = fit.outcome.metrics, fit.outcome.tables["measured_assays"]
    assert metrics["test_rmse"] == pytest.approx(root_mean_squared_error(*pair), rel=1e-5)
    assert metrics["test_r2"] == pytest.approx(r2_score(*pair), rel=1e-5)
    assert metrics["test_r2"] > 0.7 and metrics["test_auroc"] > 0.9
    assert (row["labels"], row["exact"]) == (180, actual.count())
    assert found["prediction"].filter(test["potency"] == ">4000.0").mean() > 4000
    assert "secret" not in repr((list(fit.model), fit.outcome))

    own = Model(method.analysis, fit.model | nested("local", kept[0]))
    gains = {row["assay"]: row for row in models._by_assay(models._both(own, silos[0]), silos[0])}
    weights = silos[0].test["secret"].cast(pl.Float64)
    error = root_mean_squared_error(
        weights, method.predict(own.arrays, silos[0].test)["value_secret"]
    )
    assert gains["secret"]["federated"] == pytest.approx(error, rel=1e-5) and error < weights.std()
    assert gains["potency"]["gain"] == gains["potency"]["alone"] - gains["potency"]["federated"] > 0
    assert gains["toxic"]["metric"] == "auroc"
    assert "secret" not in repr(models.gains(own, silos[0]))


def test_nothing_is_summed_of_an_assay_that_too_few_silos_hold_exactly(tmp_path):
    method = method_of(STUDY.replace("rounds = 10", "rounds = 2"))
    silos = loaded(method, [site(tmp_path, i) for i in range(3)])
    bounds = (
        silos[2].train.with_columns(potency=pl.lit("<1000.0"), toxic=None).cast({"toxic": float})
    )
    silos[2] = replace(silos[2], train=bounds)
    fit, sums = recorded(method, silos)
    for given in (given for made in sums for given in made.given):
        assert not any(
            a.any() for n, a in given.items() if n.endswith(("moments", "errors", "auroc"))
        )
    assert fit.outcome.metrics.keys() == {"train_loss_silo_mean", "test_loss_silo_mean"}


def test_an_assay_that_is_not_listed_as_measured_is_refused_with_that_remedy(tmp_path):
    with pytest.raises(DataError, match="list it under `measured`"):
        loaded(method_of(STUDY.replace('measured = ["potency"]', "")), [site(tmp_path, 0)])


def test_only_a_target_can_be_measured():
    with pytest.raises((CosiloError, ValueError), match="add it to targets"):
        method_of('[model]\nkind = "multitask"\nmeasured = ["potency"]')
