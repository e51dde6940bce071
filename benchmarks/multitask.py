"""What companies gain from a shared trunk, on Tox21 dealt out to four of them.

    python benchmarks/multitask.py DATA [--seeds 5]
    python benchmarks/multitask.py DATA --write DIR    # for: cosilo run DIR/private.toml ...

DATA/tox21 has `<company>.csv`, `<company>.test.csv` and a reference.json. A company's AUROC is the
mean over its assays with five held-out rows of each class, and a figure is the companies' mean.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from cosilo.core.arrays import nested
from cosilo.learning.driver import fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.rows import Rows
from cosilo.learning.method.study import AnalysisSettings
from cosilo.learning.methods.multitask.fingerprints import fingerprints


def companies(folder, assays):
    """With every assay that a company holds as private."""
    for test_path in sorted(folder.glob("*.test.csv")):
        name = test_path.name.removesuffix(".test.csv")
        train, test = (
            pl.read_csv(path, schema_overrides=dict.fromkeys(assays, pl.Float64))
            for path in (folder / f"{name}.csv", test_path)
        )
        yield Rows(name, train, test, private=tuple(a for a in assays if train[a].count()))


def mean_auroc(test, predicted):
    scored = [(test[assay].to_numpy(), np.asarray(scores)) for assay, scores in predicted.items()]
    return np.mean(
        [
            roc_auc_score(labels[labels >= 0], scores[labels >= 0])
            for labels, scores in scored
            if min((labels == 0).sum(), (labels == 1).sum()) >= 5
        ]
    )


def network(silos, seed, targets=(), alone=False):
    """Each company's AUROC, by scikit-learn from what it would predict."""
    model = {"kind": "multitask", "targets": targets}
    analysis = AnalysisSettings.model_validate({"model": model, "training": {"seed": seed}})
    method = (
        method_for(analysis) if alone else method_for(analysis, Agreement(len(silos), len(silos)))
    )
    given = [Rows(rows.silo, rows.train, rows.test) for rows in silos] if targets else silos
    result, kept = fit_here(method, given)
    areas = []
    for rows, local in zip(silos, kept, strict=True):
        found = method.predict(result.model | nested("local", local), rows.test)
        areas.append(mean_auroc(rows.test, {a: found[f"probability_{a}"] for a in rows.private}))
    return areas


def pooled_logistic(silos, assays):
    """The reference's model, but on the fingerprints that the network reads."""
    train = pl.concat(rows.train for rows in silos)
    molecules, fits = fingerprints(train["smiles"], 4096)[0], {}
    for assay in assays:
        measured = train[assay].is_not_null().to_numpy()
        model = LogisticRegression(C=0.1, max_iter=2000)
        fits[assay] = model.fit(molecules[measured].toarray(), train[assay].drop_nulls())
    areas = []
    for rows in silos:
        test = fingerprints(rows.test["smiles"], 4096)[0].toarray()
        areas.append(mean_auroc(rows.test, {a: fits[a].decision_function(test) for a in assays}))
    return np.mean(areas)


def write(out, folder, silos, assays):
    for setting, targets in (("private", []), ("named", assays)):
        (out / setting).mkdir(parents=True, exist_ok=True)
        (out / f"{setting}.toml").write_text(
            f'name = "tox21-{setting}"\ntable = "assays"\n\n'
            f'[model]\nkind = "multitask"\ntargets = {json.dumps(targets)}\n'
        )
        for rows in silos:
            (out / setting / f"{rows.silo}.toml").write_text(
                f'name = "{rows.silo}"\n\n[tables.assays]\n'
                f"path = {json.dumps(f'{folder / rows.silo}.csv')}\n"
                f"test_path = {json.dumps(f'{folder / rows.silo}.test.csv')}\n"
                f"private = {json.dumps([] if targets else rows.private)}\n"
            )
        print(f"cosilo run {out / setting}.toml --silos {out / setting}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--write", type=Path, help="write studies and silo files here instead")
    given = parser.parse_args()
    folder = given.data.resolve() / "tox21"
    reference = json.loads((folder / "reference.json").read_text())
    assays = reference["target"]
    silos = list(companies(folder, assays))
    if given.write:
        return write(given.write, folder, silos, assays)

    for name, metrics in reference["metrics"].items():
        print(f"{f'logistic on bits, {name}':32}{metrics['auroc']['mean_of_sites']:.3f}")
    print(f"{'logistic on counts, pooled':32}{pooled_logistic(silos, assays):.3f}")
    settings = {
        "network, alone": lambda seed: [network([rows], seed, alone=True)[0] for rows in silos],
        "federated, private heads": lambda seed: network(silos, seed),
        "federated, assays named": lambda seed: network(silos, seed, assays),
    }
    for name, run in settings.items():
        areas = np.array([run(seed) for seed in range(given.seeds)])
        means = areas.mean(axis=1)
        print(
            f"{name:32}{means.mean():.3f}  seeds {means.min():.3f} to {means.max():.3f}  "
            f"by company {areas.mean(axis=0).round(3)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
