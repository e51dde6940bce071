import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from federation import method_of, recorded
from rdkit import Chem
from scipy import sparse
from sklearn.metrics import log_loss, roc_auc_score

from cosilo.core.arrays import nested
from cosilo.core.errors import CosiloError, DataError
from cosilo.learning.cells.columns import ROW, UNIT
from cosilo.learning.driver import fit_here
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.rows import Rows
from cosilo.learning.methods.multitask import network as assay_network
from cosilo.learning.methods.multitask.fingerprints import fingerprints
from cosilo.learning.model import Model
from cosilo.learning.predict import predict

CORES = ["c1cc({})cc({})c1{}", "C1C({})CC({})CC1{}", "n1c({})cc({})cc1{}", "C({})C({})CC{}"]
ACTIVE = ["Br", "[N+](=O)[O-]", "C#N", "S", "P(=O)(O)O"]
INERT = ["C", "CC", "O", "OC", "N", "F", "Cl", "C(=O)O", "C(=O)N", "CO", "CCN", "C(F)(F)F", "C=C"]


def molecules(rng, size, assays):
    """Every assay responds, with noise, to the same few groups."""
    groups = rng.choice(ACTIVE + INERT, (size, 3))
    smiles = [rng.choice(CORES).format(*row) for row in groups]
    chance = np.where(np.isin(groups, ACTIVE).any(axis=1), 0.85, 0.1)
    frame = pl.DataFrame({"smiles": smiles, ROW: range(size), UNIT: range(size)})
    for assay in assays:
        labels = np.where(rng.random(size) < 0.3, np.nan, rng.random(size) < chance)
        frame = frame.with_columns(pl.Series(assay, labels, nan_to_null=True))
    return frame


def silo(method, seed, held=(), private=(), size=150):
    rng = np.random.default_rng(seed)
    absent = [t for t in method.targets if t not in (*held, *private)]
    train, test = (
        molecules(rng, n, [*held, *private]).with_columns(
            pl.lit(None, pl.Float64).alias(target) for target in absent
        )
        for n in (size, 150)
    )
    return Rows(f"silo{seed}", train, test, private=tuple(private))


def multitask(targets=(), training="rounds = 12\nbatch_size = 8", silos=3, **terms):
    model = f'[model]\nkind = "multitask"\nbits = 512\nhidden = 16\ntargets = {list(targets)}'
    return method_of(f"{model}\n[training]\n{training}", silos, **terms)


def contributions(method, silos):
    """The fit, and each sum's contributions."""
    result, sums = recorded(method, silos)
    assert "secret" not in repr([list(made.state) for made in sums])
    return result, [made.given for made in sums]


def test_fingerprints_count_substructures_however_the_molecule_is_written():
    matrix, readable = fingerprints(pl.Series(["OCC", " C(O)C", "C1CCCCC1"]), 4096)
    first, second, ring = matrix.toarray()
    assert readable.all() and (first == second).all()
    assert ring[ring > 0] == pytest.approx([np.log(7)] * 3)  # six like atoms at three radii


@pytest.mark.parametrize("batch", [slice(None), np.array([4, 1])])
def test_gradient_and_own_heads_step_match_finite_differences(monkeypatch, batch):
    monkeypatch.setattr(assay_network, "DROPOUT", 0.0)
    monkeypatch.setattr(assay_network, "LONGEST_GRADIENT", np.inf)
    rng, network = np.random.default_rng(0), assay_network.AssayNetwork(5, 3, 2)
    x, signs = rng.random((6, 5)), rng.choice([-1.0, 0.0, 1.0], (6, 2))
    point = rng.normal(size=network.size + 4)

    def loss(point):
        trunk, bias, heads = network.parts(point[:-4])
        used = np.array([heads[1], point[-4:]])
        logits = np.maximum(x @ trunk + bias, 0) @ used[:, :-1].T + used[:, -1]
        fit = (np.logaddexp(0, -signs * logits) * abs(signs))[batch].sum(axis=1).mean()
        decay = assay_network.DECAY / 2 * ((trunk**2).sum() + (used[:, :-1] ** 2).sum())
        return fit / np.sqrt(abs(signs).sum() / 6) + decay

    expected = [(loss(point + h) - loss(point - h)) / 2e-6 for h in 1e-6 * np.eye(len(point))]
    data = map(sparse.csr_array, (x, signs, 0 * signs))
    problem = assay_network.AssayProblem(network, *data, [1], {"own": point[-4:]}, 1.0, rng)
    found = [*problem.gradient(point[:-4], batch), *(point[-4:] - problem.own[0])]
    assert found == pytest.approx(expected, abs=1e-5)


def test_metrics_equal_scikit_learn_on_the_predictions():
    method = multitask(["ames", "herg"])
    silos = [silo(method, i, ["ames", "herg"], [f"own{i}"]) for i in range(3)]
    result, kept = fit_here(method, silos)
    pairs, means = {"ames": [], "herg": []}, []
    for rows, local in zip(silos, kept, strict=True):
        found = method.predict(result.model | nested("local", local), rows.test)
        scored = {
            assay: np.c_[rows.test[assay], found[f"probability_{assay}"]][
                rows.test[assay].is_not_null()
            ]
            for assay in (*pairs, *rows.private)
        }
        means.append(np.mean([roc_auc_score(*pair.T) for pair in scored.values()]))
        pairs = {assay: [*pairs[assay], *scored[assay]] for assay in pairs}
    outcome = result.outcome
    pooled = np.mean([roc_auc_score(*np.array(pair).T) for pair in pairs.values()])
    loss = log_loss(*np.array(pairs["ames"] + pairs["herg"]).T)
    assert outcome.metrics["test_auroc_silo_mean"] == pytest.approx(np.mean(means), abs=5e-4)
    assert outcome.metrics["test_auroc"] == pytest.approx(pooled, abs=5e-4) and pooled > 0.75
    assert outcome.metrics["test_loss"] == pytest.approx(loss, rel=1e-4)
    assert [line.label for line in outcome.plots["roc"].lines] == ["ames", "herg"]


@pytest.mark.parametrize("targets", [[], ["ames"]])
def test_early_stopping_watches_private_assays_and_spares_a_target_with_few_labels(targets):
    method = multitask(targets, "rounds = 6\nbatch_size = 8\npatience = 1")
    silos = [silo(method, i, targets, [f"own{i}"], size=300) for i in range(3)]
    if targets:  # two actives a silo: enough to share a head until some are set aside
        few = pl.col("ames").fill_null(0).cum_sum() <= 2
        silos = [replace(s, train=s.train.with_columns(pl.col("ames") * few)) for s in silos]
    result, sums = recorded(method, silos)
    rounds = [made.total for made in sums if made.sum.per_round]
    assert all(total["validation.silo_loss"][1] == 3 for total in rounds)
    assert not any(total["validation.counts"].any() for total in rounds)
    assert result.outcome.metrics["test_auroc_silo_mean"] > 0.7


def test_a_small_silo_with_a_private_assay_gains_over_training_alone():
    method = multitask(training="rounds = 15", silos=4)
    silos = [silo(method, i, private=[f"own{i}"], size=300 if i else 40) for i in range(4)]

    def area(method, silos):
        result, kept = fit_here(method, silos)
        sums = method.score(result.model | nested("local", kept[0]), silos[0].test)
        return method_for(method.analysis).metrics(sums)["auroc"]

    assert area(method, silos) > area(method_for(method.analysis), silos[:1]) + 0.05


def test_private_assays_leave_no_trace_in_names_or_shapes():
    method = multitask(["ames"], "rounds = 2")
    private = [[], ["secret_a"], ["secret_b", "secret_c", "secret_d"]]
    result, sums = contributions(method, [silo(method, i, ["ames"], private[i]) for i in range(3)])
    for given in sums:
        forms = [{name: (a.shape, a.dtype) for name, a in one.items()} for one in given]
        assert forms[0] == forms[1] == forms[2] and "secret" not in repr(forms)
    assert "secret" not in repr((list(result.model), result.outcome))
    assert b"secret" not in Model(method.analysis, result.model).to_bytes()


@pytest.mark.parametrize("why", ["two holders", "small class", "private at one"])
def test_a_head_that_could_expose_a_silo_stays_there(why):
    method = multitask(["rare", "ames"], "rounds = 2")
    silos = [silo(method, i, ["rare", "ames"]) for i in range(3)]
    if why == "two holders":
        silos[2] = silo(method, 2, ["ames"])
    elif why == "private at one":
        silos[2] = silo(method, 2, ["ames"], ["rare"])
    else:
        silos = [
            replace(s, train=s.train.with_columns(rare=1.0 * (pl.col(ROW) == 0))) for s in silos
        ]
    result, sums = contributions(method, silos)
    assert result.model["shared"].tolist() == [False, True]
    for one in (one for given in sums for one in given):
        assert not any(array[0].any() for name, array in one.items() if name.endswith("counts"))
        if "change" in one:
            rare, ames = method.network.parts(one["change"])[2]
            assert not rare.any() and ames.any()
        if "classes" in one and why != "small class":
            assert not one["classes"][:, 0].any()
    assert "stayed in the silos: rare" in result.outcome.notes[0]


def test_held_out_scores_of_too_few_silos_are_not_summed():
    method = multitask(["ames"], "rounds = 2")
    silos = [silo(method, i, ["ames"], ["own"]) for i in range(3)]
    few = silos[0].test.head(6).with_columns(ames=pl.lit(None, pl.Float64))
    result, sums = contributions(method, [replace(silos[0], test=few), *silos[1:]])
    assert not any("test." in name for given in sums for name in given[0])
    assert not any(name.startswith("test") for name in result.outcome.metrics)


def test_a_head_is_shared_only_if_every_sample_has_enough_holders():
    method = multitask(["some", "all"], "rounds = 1\nsample = 0.6", silos=5)
    silos = [silo(method, i, ["some", "all"][i // 4 :], size=60) for i in range(5)]
    result, kept = fit_here(method, silos)
    assert result.model["shared"].tolist() == [False, True]
    assert [local["head.some"].any() for local in kept[:4]] == [True] * 4  # even if never drawn


def test_the_champion_is_compared_on_the_heads_that_both_share():
    champion, method = multitask(["ames"], "rounds = 1"), multitask(["ames"])
    silos = [silo(method, i, ["ames"], ["own"]) for i in range(3)]
    old, _ = fit_here(champion, silos)
    method.champion = Model(champion.analysis, old.model).method, old.model
    new, _ = fit_here(method, [replace(rows, champion=rows.test.drop("own")) for rows in silos])
    fewer, _ = fit_here(method, [replace(rows, champion=rows.test[::2]) for rows in silos])
    halves, _ = fit_here(champion, [replace(rows, test=rows.test[::2]) for rows in silos])
    assert fewer.compared[1] == pytest.approx(halves.outcome.metrics["test_auroc"], abs=5e-4)
    areas = [result.outcome.metrics["test_auroc"] for result in (new, old)]
    assert new.compared == pytest.approx(areas, abs=5e-4)


def test_prediction_is_empty_for_an_unreadable_smiles(capfd):
    method = multitask(["ames"], "rounds = 2")
    result, _ = fit_here(method, [silo(method, i, ["ames"], ["own"]) for i in range(3)])
    model = Model.from_bytes(Model(method.analysis, result.model).to_bytes())
    texts = ["CCBr", "C1CC", None, "CC O", "CCé", "C" * 6000, "CCO"]
    found = predict(model, pl.DataFrame({"smiles": texts}))
    assert found.columns == ["prediction", "probability_ames"]
    assert found["prediction"].is_not_null().to_list() == [True, *[False] * 5, True]
    assert predict(model, pl.DataFrame({"smiles": texts}).clear()).is_empty()
    assert capfd.readouterr().err == ""


def test_only_a_silo_can_predict_when_all_heads_are_private():
    method = multitask(training="rounds = 1")
    silos = [silo(method, i, private=["own"]) for i in range(3)]
    result, _ = fit_here(method, silos)
    with pytest.raises(CosiloError, match="cosilo silo predict"):
        method.predict(result.model, silos[0].test)


def test_an_unreadable_smiles_is_named_to_the_operator_alone():
    method = multitask(["ames"])
    silos = [silo(method, i, ["ames"]) for i in range(3)]
    silos[1].test[3, "smiles"] = "C1CCsecret"
    with pytest.raises(DataError, match="'smiles'") as caught:
        fit_here(method, silos)
    assert "secret" not in str(caught.value) and "C1CCsecret" in caught.value.detail


@pytest.mark.parametrize(
    ("targets", "held", "message"),
    [(["ames", "amse"], ["ames"], "labels for 'amse'"), ([], [], "Name the assays")],
)
def test_a_study_without_labels_is_refused(targets, held, message):
    method = multitask(targets)
    with pytest.raises(CosiloError, match=message):
        fit_here(method, [silo(method, i, held) for i in range(3)])


def test_without_rdkit_the_remedy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "rdkit", None)
    with pytest.raises(CosiloError, match="pip install rdkit"):
        multitask().versions()


def test_molecules_as_large_as_peptides_train_at_the_default_rate():
    rng = np.random.default_rng(0)

    def peptides(size):
        chains = ["".join(rng.choice(list("ACDEFGHIKLMNPQRSTVWY"), 20)) for _ in range(size)]
        smiles = [Chem.MolToSmiles(Chem.MolFromSequence(chain)) for chain in chains]
        return pl.DataFrame({"smiles": smiles, "own": [float("W" in chain) for chain in chains]})

    method = method_for(method_of('[model]\nkind = "multitask"').analysis)
    result, _ = fit_here(method, [Rows("one", peptides(150), peptides(50), private=("own",))])
    assert result.outcome.metrics["test_auroc_silo_mean"] > 0.95


def test_a_model_that_stopped_early_keeps_nothing_of_its_bits():
    method = multitask(["a"], "rounds = 6\nbits = 8\nstop_at = 0.01")
    silos = [silo(method, seed, ["a"], size=300) for seed in range(3)]
    stopped = fit_here(method, silos)[0].model
    plain = fit_here(multitask(["a"], "rounds = 2\nbits = 32\nstop_at = 0.01"), silos)[0].model
    assert stopped.keys() == plain.keys()
    # Both took their one step at full precision, so a warm start goes on alike from either.
    after = [fit_here(multitask(["a"], "rounds = 2"), silos, m)[0].model for m in (stopped, plain)]
    assert after[0]["weights"] == pytest.approx(after[1]["weights"], abs=0.01)
