"""What a user would run on pooled rows: `python pooled.py KIND SILOS_FOLDER`. See kinds.py."""

import re
import sys
from pathlib import Path

import pandas as pd


def regression(kind, rows, x):
    import statsmodels.api as sm

    model = {"linear": sm.OLS, "logistic": sm.Logit, "poisson": sm.Poisson}[kind]
    return model(rows[kind], sm.add_constant(x)).fit().bse


def negative_binomial(_, rows, x):
    import statsmodels.api as sm

    return sm.NegativeBinomial(rows["poisson"], sm.add_constant(x)).fit(maxiter=200).bse


def ordinal(_, rows, x):
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    return OrderedModel(rows["grade"], x, distr="logit").fit(method="bfgs").bse


def mixed(_, rows, x):
    import statsmodels.api as sm

    return sm.MixedLM(rows["linear"], sm.add_constant(x), rows["site"]).fit().bse


def imputed(_, rows, x):
    import statsmodels.api as sm
    from statsmodels.imputation.mice import MICE, MICEData

    data, formula = MICEData(x.join(rows["logistic"])), f"logistic ~ {' + '.join(x)}"
    return MICE(formula, sm.Logit, data).fit(n_imputations=20).bse


def weighted(_, rows, x):
    import statsmodels.api as sm

    treated = rows["logistic"]
    chance = sm.Logit(treated, sm.add_constant(x.filter(regex=r"^x\d"))).fit().predict()
    weights = treated / chance + (1 - treated) / (1 - chance)
    return sm.WLS(rows["linear"], sm.add_constant(treated), weights).fit(cov_type="HC0").bse


def validate(_, rows, x):
    import statsmodels.api as sm
    from scipy.special import expit
    from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

    logits = 0.5 * x["x0"] - 0.3 * x["x1"]
    for score in (roc_auc_score, average_precision_score, brier_score_loss):
        score(rows["logistic"], expit(logits))
    return sm.Logit(rows["logistic"], sm.add_constant(logits)).fit().params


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

    return MLPClassifier((64, 32), max_iter=50, n_iter_no_change=50).fit(x, rows["logistic"])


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
    """A network of the same shape, on as many words."""
    import torch
    from torch import nn

    listed = Path(sys.argv[2]).with_name("words.txt").read_text().split()
    codes, size = {word: code for code, word in enumerate(listed)}, len(listed) + 2
    texts = (re.findall(r"[\w']+", text.lower()) for text in rows["text"])
    padded = ([size - 1] * 3 + [codes.get(word, size - 2) for word in text] for text in texts)
    examples = torch.tensor([own[i : i + 4] for own in padded for i in range(len(own) - 3)])
    layers = nn.Flatten(), nn.Linear(96, 128), nn.ReLU(), nn.Linear(128, 32), nn.Linear(32, size)
    network = nn.Sequential(nn.Embedding(size, 32), *layers)
    optimiser = torch.optim.SGD(network.parameters(), 0.5)
    chosen = torch.randint(len(examples), (min(8 * len(examples), 60 * 4 * 5000),))
    for batch in examples[chosen].split(128):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(batch[:, :3]), batch[:, 3]).backward()
        optimiser.step()


if __name__ == "__main__":
    kind, folder = sys.argv[1:]
    files = sorted(Path(folder).glob("*.csv"))
    rows = pd.concat((pd.read_csv(f).assign(site=f.stem) for f in files), ignore_index=True)
    kind = "logistic" if kind == "private" else kind
    x = rows.filter(regex="^x")
    x = x if x.empty else pd.get_dummies(x, drop_first=True, dtype=float)
    globals().get(kind, regression)(kind, rows, x)
