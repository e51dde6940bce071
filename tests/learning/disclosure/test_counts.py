"""Count first, and the scores that follow it."""

from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
from consortium import Archives
from federation import fit
from sites import FEATURES, patients
from sklearn import metrics

from cosilo.core.errors import CosiloError
from cosilo.learning.evaluation import scores

STUDY = FEATURES + '[model]\nkind = "logistic"\ntarget = "died"\n'
SITES = [patients(i) for i in range(3)]


def with_rare(column, common, rare, count):
    """Sites in which `rare` is left in only so many rows."""
    sites = [site.with_columns(pl.col(column).replace(rare, common)) for site in SITES]
    kept = pl.when(pl.int_range(pl.len()) < count).then(pl.lit(rare)).otherwise(column)
    return [sites[0].with_columns(kept.alias(column)), *sites[1:]]


def test_a_small_level_is_refused_by_name():
    with pytest.raises(CosiloError, match=r"Level 'poor' of 'health' has fewer than 5.*Merge"):
        fit(STUDY, with_rare("health", "good", "poor", 4))


def test_a_small_outcome_class_is_refused():
    with pytest.raises(CosiloError, match="Value 1 of 'died'"):
        fit(STUDY, with_rare("died", 0, 1, 2))


def test_a_number_that_is_only_ever_0_or_1_is_counted_and_others_are_not():
    flags = [site.with_columns(dose=pl.lit(0)) for site in SITES]
    flags[0] = flags[0].with_columns(dose=(pl.int_range(pl.len()) == 0).cast(pl.Int64))
    with pytest.raises(CosiloError, match="Value 1 of 'dose'"):
        fit(STUDY, flags)
    assert fit(STUDY, [flags[0], *SITES[1:]])[2].rows == 600


def test_no_rows_and_a_few_get_the_same_answer():
    answers = set()
    for sizes in ((0, 0, 0), (1, 0, 0), (200, 200, 0), (1, 1, 1)):
        with pytest.raises(CosiloError, match="Too few rows are left") as caught:
            fit(STUDY, [site.head(size) for site, size in zip(SITES, sizes, strict=True)])
        answers.add(str(caught.value))
    assert len(answers) == 1


def test_a_comparison_that_is_written_as_text_is_told_how_to_write_a_range():
    with pytest.raises(CosiloError, match=r"Too few rows.*write a range as \{ min = 65 \}"):
        fit(STUDY + '[where]\nage = ">= 65"', [site.clear() for site in SITES])


def test_test_metrics_that_too_few_silos_hold_are_left_out():
    outcome = fit(STUDY, SITES, [patients(7), patients(8), patients(9).clear()])[2]
    assert not any(name.startswith("test_") for name in outcome.metrics)
    assert "left out" in " ".join(outcome.notes)


def test_small_counts_patients_and_not_their_visits():
    sites = [
        site.with_columns(who=pl.int_range(pl.len()))
        for site in with_rare("health", "good", "poor", 6)
    ]
    sites[1][0, "health"] = "poor"
    assert fit(STUDY, sites, unit="who")[2].rows == 600
    sites[0] = sites[0].with_columns(pl.col("who").clip(5))
    with pytest.raises(CosiloError, match="Level 'poor' of 'health' has fewer than 5 patients"):
        fit(STUDY, sites, unit="who")


@pytest.mark.parametrize("study", [STUDY, FEATURES + '[model]\nkind = "describe"'])
def test_a_level_that_one_silo_alone_holds_is_refused_unless_checks_are_off(study):
    with pytest.raises(CosiloError, match="Level 'poor' of 'health' is held by one silo alone"):
        fit(study, sites := with_rare("health", "good", "poor", 40))
    assert fit(study, sites, min_cell=1)[2].rows == 600


def test_metrics_from_sums_are_scikit_learns():
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 2, 5000)
    labels = (rng.random(5000) < scores.sigmoid(logits)).astype(float)
    found = scores.metrics_of(scores.binary_sums(logits, labels))
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(labels, logits), abs=2e-4)
    assert found["loss"] == pytest.approx(metrics.log_loss(labels, scores.sigmoid(logits)))
    assert found["accuracy"] == metrics.accuracy_score(labels, logits > 0)
    actual = 1e9 + logits + rng.normal(size=5000)
    found = scores.metrics_of(scores.regression_sums(1e9 + logits, actual, 1e9))
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(actual, 1e9 + logits))
    assert found["r2"] == pytest.approx(metrics.r2_score(actual, 1e9 + logits))


def test_a_column_to_impute_needs_enough_silos_and_enough_known_values():
    study = STUDY.replace('dose = "number"', 'dose = { missing = "impute" }')

    def known(*counts):
        first = [pl.when(pl.int_range(pl.len()) < n).then("dose") for n in counts]
        return [site.with_columns(dose=kept) for site, kept in zip(SITES, first, strict=True)]

    with pytest.raises(CosiloError, match=r"Fewer than 3 silos .* values of 'dose'"):
        fit(study, known(200, 200, 0))
    with pytest.raises(CosiloError, match="known part of 'dose' has fewer than 5"):
        fit(study, known(1, 1, 1))
    assert fit(study, known(50, 50, 50))[2].rows == 600


@pytest.mark.parametrize(("word", "refused"), [("Deceased", True), ("alive", False)])
def test_a_silo_without_events_must_share_the_others_word(tmp_path, word, refused):
    words = pl.col("died").replace_strict({0: "Alive", 1: "Dead"})
    frames = {f"s{i}": site.with_columns(words) for i, site in enumerate(SITES)}
    silos = Archives(tmp_path, frames | {"odd": patients(9, 20).with_columns(died=pl.lit(word))})
    with pytest.raises(CosiloError, match="no 'Dead' at all") if refused else nullcontext():
        assert silos.run(STUDY + 'positive = "Dead"').outcome.rows == 620
