import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from federation import method_of, rows_of
from pydantic import ValidationError
from scipy.special import log_softmax

from cosilo.core.arrays import nested
from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here
from cosilo.learning.methods.next_word import network as word_network
from cosilo.learning.methods.next_word.vocabulary import Vocabulary
from cosilo.learning.model import Model
from cosilo.learning.predict import predict

PHRASES = ["see you soon", "thank you kindly", "call me later", "see you soon, bye", "i'm so sorry"]
WORDS = sorted({*" ".join(PHRASES).replace(",", "").split(), "hello", "ann", "bob"})
PRIVACY = '[privacy]\nepsilon = 20\ndelta = 1e-3\nprotect = "silo"'


def next_word(more="", silos=3, words=WORDS):
    model = f'[model]\nkind = "next_word"\nwidth = 8\nwords = {json.dumps(words)}'
    return method_of(f"{model}\n{more}", silos)


def clients(method, size=100):
    """Every third client greets Bob, and the others Ann."""
    rng = np.random.default_rng(0)
    phrases = [
        [*PHRASES, "hello ann" if i % 3 else "hello bob"] for i in range(method.agreed.silos)
    ]
    train, test = ([{"text": rng.choice(own, n)} for own in phrases] for n in (size, 30))
    return rows_of(method, train, test)


@pytest.fixture(scope="module")
def fitted():
    method = next_word(silos=30)
    silos = clients(method)
    return method, silos, *fit_here(method, silos)


def test_early_stopping_watches_messages_that_are_set_aside():
    method = next_word("[training]\nstop_at = 0.6")
    outcome = fit_here(method, clients(method))[0].outcome
    (table,) = outcome.tables["early_stopping"]
    assert table["validation_rows"] == 60 and 0 < table["rounds_kept"] < 59
    assert outcome.metrics["test_accuracy"] > 0.5


def test_words_are_found_as_phones_type_them():
    vocabulary = Vocabulary(["i'm", "café"])
    unknown, start, comma, stop = 2, 3, 4, 5
    texts = ["I\N{RIGHT SINGLE QUOTATION MARK}m, CAFE\N{COMBINING ACUTE ACCENT}!", "42", "? zz i'm"]
    examples = vocabulary.examples(pl.Series(texts))
    assert examples.words.tolist() == [0, 1, unknown, 0]
    assert examples.first.tolist() == [True, False, True, False]
    assert examples.contexts.tolist() == [
        [start, start, start],
        [start, 0, comma],
        [start, start, stop],
        [start, stop, unknown],
    ]


def test_gradient_matches_finite_differences_of_the_full_softmax(monkeypatch):
    monkeypatch.setattr(word_network, "_LONGEST_GRADIENT", np.inf)
    vocabulary, rng = Vocabulary(WORDS), np.random.default_rng(0)
    network = word_network.WordNetwork(vocabulary, 2)
    examples = vocabulary.examples(pl.Series([*PHRASES, "you you zz"]))
    weights = rng.normal(size=len(network.initial(0)))

    def loss(weights):
        ((_, logits),) = network.logits(weights, examples.contexts)
        return -log_softmax(logits, axis=1)[np.arange(len(examples)), examples.words].mean()

    steps = 1e-6 * np.eye(len(weights))
    expected = [(loss(weights + h) - loss(weights - h)) / 2e-6 for h in steps]
    found = word_network.WordProblem(network, examples, rng).gradient(weights, slice(None))
    assert found == pytest.approx(expected, abs=1e-6)


def test_scores_of_a_model_that_knows_only_the_order_of_the_list():
    method = next_word(words=["a", "b", "c", "d"])
    weights = np.zeros_like(method.network.initial(0))
    method.network.parts(weights).bias[:] = np.log([0.2, 0.15, 0.1, 0.05, 0.5])
    frame = pl.DataFrame({"text": ["a a c", "a", "b zz d"]})
    metrics = method.metrics(method.score({"weights": weights}, frame))
    assert (metrics["accuracy"], metrics["top3_accuracy"], metrics["coverage"]) == (0.25, 0.5, 0.75)
    assert metrics["loss"] == pytest.approx(-np.log([0.2, 0.1, 0.5, 0.05]).mean())


def test_suggestions_and_completions(fitted):
    method, _, result, _ = fitted
    model = Model.from_bytes(Model(method.analysis, result.model).to_bytes())
    texts = [
        "See you ",
        "thank you ",
        "see you so",
        "i'm so so",
        "I'",
        "see you soon,",
        "see x",
        None,
    ]
    found = predict(model, pl.DataFrame({"text": texts}))
    assert found["prediction"].to_list() == [
        "soon",
        "kindly",
        "soon",
        "sorry",
        "i'm",
        "bye",
        None,
        None,
    ]
    assert set(found.row(2)) == {"soon", "so", "sorry"}
    assert found.row(4) == ("i'm", "i'm", None, None)
    assert predict(model, pl.DataFrame({"text": texts}).clear()).is_empty()


def test_many_clients_are_sampled_and_reach_the_best_possible_accuracy(fitted):
    method, silos, result, _ = fitted
    assert method.agreed.invited(method.rounds.sum.sample) == 12
    texts = pl.concat(rows.test for rows in silos)["text"]
    wrong = (texts == "hello bob").sum() / texts.str.count_matches(" ").sum()
    assert result.outcome.metrics["test_accuracy"] == pytest.approx(1 - wrong)


def test_fine_tuning_is_personal_and_stays_in_the_silo():
    method = next_word("[training]\nrounds = 30")
    result, kept = fit_here(method, clients(method, 3000))
    prompt = pl.DataFrame({"text": ["hello "]})
    models = [result.model, *(result.model | nested("local", local) for local in kept[:2])]
    assert [method.predict(m, prompt)["prediction"][0] for m in models] == ["ann", "bob", "ann"]
    metrics = result.outcome.metrics
    assert metrics["test_personal_accuracy"] == 1 > metrics["test_accuracy"]
    assert list(result.model) == ["weights"]


def test_a_silo_with_nothing_to_score_is_no_holder():
    method = next_word("[training]\nrounds = 1")
    silos = clients(method)
    silos[0] = replace(silos[0], test=silos[0].test.with_columns(text=pl.lit("bye")))
    result, _ = fit_here(method, silos)
    assert not any(name.startswith("test") for name in result.outcome.metrics)


def test_a_private_run_prices_every_phase_and_still_learns():
    method = next_word(PRIVACY, silos=90)
    silos = clients(method)
    assert all(sum.release and sum.sample is None for sum in method.sums())
    result, kept = fit_here(method, silos)
    exact = [method.metrics(method.score(result.model, rows.test)) for rows in silos]
    mean, outcome = np.mean([metrics["accuracy"] for metrics in exact]), result.outcome
    assert mean > 0.7 and outcome.rows is None and "personal" in kept[0]
    assert outcome.metrics["test_accuracy_silo_mean"] == pytest.approx(mean, abs=0.12)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("[privacy]\nepsilon = 1\ndelta = 1e-3", 'protect = "silo"'),
        ('[features]\nage = "number"', r"Remove \[features\]"),
        ('[training]\nbatch_size = "all"', "batch_size of 1 to"),
    ],
)
def test_settings_that_do_not_apply_are_refused(more, message):
    with pytest.raises(CosiloError, match=message):
        next_word(more)


def test_a_public_list_may_hold_numbers_abbreviations_and_signs():
    words = ["the", "1", "don't", "u.s", "of", "1st", "café", "\N{DEGREE SIGN}", "a"]
    assert next_word(words=words).options.words == ("the", "don't", "of", "café", "a")
    with pytest.raises(ValidationError, match="'the,120' is not a word"):
        next_word(words=["the,120", "of,80", "a,70"])


def test_the_list_is_folded_like_the_text_and_holds_only_words():
    assert next_word(words=["I", "The", "the", "a"]).options.words == ("i", "the", "a")
    with pytest.raises(ValidationError, match="'new york' is not a word"):
        next_word(words=[*WORDS, "new york"])
