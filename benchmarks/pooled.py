"""What a user would run on pooled rows: `python pooled.py KIND SILOS_FOLDER`. See kinds.py."""

import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pandas as pd


def regression(kind, rows, x):
    import statsmodels.api as sm

    model = {"linear": sm.OLS, "logistic": sm.Logit, "poisson": sm.Poisson}[kind]
    return model(rows[kind], sm.add_constant(x)).fit().bse


def cox(_, rows, x):
    from lifelines import CoxPHFitter

    frame = x.join(rows[["time", "event", "site"]])
    return CoxPHFitter().fit(frame, "time", "event", strata=["site"])


def describe(_, rows, x):
    return x.groupby(rows["logistic"]).describe()


def survival(_, rows, x):
    from lifelines import KaplanMeierFitter
    from lifelines.statistics import multivariate_logrank_test

    for _, group in rows.groupby("logistic"):
        KaplanMeierFitter().fit(group["time"], group["event"])
    return multivariate_logrank_test(rows["time"], rows["logistic"], rows["event"])


def trees(_, rows, x):
    from sklearn.ensemble import HistGradientBoostingClassifier

    return HistGradientBoostingClassifier(early_stopping=False).fit(x, rows["logistic"])


def mlp(_, rows, x):
    from sklearn.neural_network import MLPClassifier

    return MLPClassifier((64, 64), max_iter=50, n_iter_no_change=50).fit(x, rows["logistic"])


def torch(_, rows, x):
    import torch
    from risknet import build

    network = build(x.shape[1], 1)
    optimiser = torch.optim.Adam(network.parameters())
    inputs, labels = (
        torch.tensor(v.to_numpy(), dtype=torch.float32) for v in (x, rows["logistic"])
    )
    for _ in range(10):
        for batch in torch.randperm(len(x)).split(32):
            optimiser.zero_grad()
            logits = network(inputs[batch])[:, 0]
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
            optimiser.step()


def multitask(_, rows, x):
    import numpy as np
    from rdkit import Chem
    from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator
    from scipy import sparse
    from sklearn.neural_network import MLPClassifier

    morgan = GetMorganGenerator(radius=2, fpSize=2048)
    bits = np.array([morgan.GetFingerprintAsNumPy(Chem.MolFromSmiles(s)) for s in rows["smiles"]])
    network = MLPClassifier((128,), max_iter=50, n_iter_no_change=50)
    return network.fit(sparse.csr_matrix(bits, dtype="float32"), rows[["ames", "herg"]].fillna(0))


def next_word(_, rows, x):
    return Counter(pair for text in rows["text"] for pair in pairwise(text.lower().split()))


if __name__ == "__main__":
    kind, folder = sys.argv[1:]
    files = sorted(Path(folder).glob("*.csv"))
    rows = pd.concat((pd.read_csv(f).assign(site=f.stem) for f in files), ignore_index=True)
    kind = "logistic" if kind == "private" else kind
    globals().get(kind, regression)(kind, rows, rows.filter(regex=r"^x\d"))
