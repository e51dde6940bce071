"""`[search]`: the candidate with the best cross-validated score is the model."""

import tomllib

import pytest
from consortium import Archives
from sites import FEATURES, patients

from cosilo.core.errors import CosiloError
from cosilo.studies import load_study

FRAMES = {f"s{seed}": patients(seed) for seed in range(3)}
MODEL = f'holdout = 0.3\n{FEATURES}[model]\nkind = "logistic"\ntarget = "died"\n'


def test_the_winner_is_fitted_as_if_alone_and_no_loser_sees_a_test_row(tmp_path):
    archives, alone = Archives(tmp_path, FRAMES), {}
    for ridge in (10, 0.01, 1):
        text = f'{MODEL}ridge = {ridge}\n[training]\nmetric = "loss"\n[validation]\nfolds = 3'
        alone[ridge] = archives.run(text).outcome
    fit = archives.run(f'{MODEL}[training]\nmetric = "loss"\n[search]\nmodel.ridge = [10, 0.01, 1]')
    assert fit.outcome.tables["search"] == [
        {"candidate": i + 1, "model.ridge": ridge, "cv_loss": own.metrics["cv_loss"], "chosen": won}
        for i, ((ridge, own), won) in enumerate(
            zip(alone.items(), ["no", "yes", "no"], strict=True)
        )
    ]
    assert fit.outcome.coefficients == alone[0.01].coefficients
    assert fit.outcome.metrics == alone[0.01].metrics
    assert [p.concludes for p in archives.plan.procedures] == [False] * 5 + [True, False]
    assert not any(p.sees_test(sum) for p in archives.plan.procedures[1:4] for sum in p.sums)


@pytest.mark.parametrize(
    ("search", "words"),
    [
        ("[search]\nmodel.ridge = [1]", "1 combination"),
        ("[search]\nmodel.ridge = [1, 1]", "twice"),
        ('[search]\nmodel.target = ["died", "age"]', "cannot be searched"),
        ("[search]\nmodel.depth = [2, 3]", "unknown key 'depth'"),
        ("[search]\nmodel.ridge = [1, -1]", "greater than or equal"),
        ("[search]\ntraining.learning_rate = [0.1, 0.2]", "gradient steps"),
        ("ridge = 2\n[search]\nmodel.ridge = [0, 1]", "in both"),
        (
            "[search]\nmodel.ridge = [0, 1]\n[privacy]\nepsilon = 1\ndelta = 1e-6",
            "without .privacy",
        ),
    ],
)
def test_a_search_that_cannot_be_made_is_refused_from_a_dictionary_too(search, words):
    with pytest.raises(CosiloError, match=f"(?s)The study: .*{words}"):
        load_study({"name": "s", "table": "patients"} | tomllib.loads(MODEL + search))
