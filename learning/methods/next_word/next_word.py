"""A keyboard's suggestions, learnt from many small clients.

After Hard et al., "Federated Learning for Mobile Keyboard Prediction" (2018).
"""

import math
from dataclasses import replace
from typing import cast

import numpy as np
import polars as pl
from pydantic import Field, field_validator

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ...cells.columns import Column
from ...evaluation.exact import Evaluation
from ...evaluation.scores import silo_mean, silo_score
from ...features.frame_cache import FrameCache
from ...method import Agreement, AnalysisSettings, Fit, Options, Outcome, Rows, Sum, Sums
from ...method.outcome import Curves, Line
from ...method.rules import Informative, Rule
from ...training.learner import Defaults, Learner
from ...training.strategies import strategy_for
from ...training.trainer import Problem
from .network import WordNetwork, WordProblem
from .vocabulary import WORD, Examples, Vocabulary, folded

MAX_WORDS = 50_000
SUGGESTIONS = 3
_MAX_BATCH = 4096
_RANKS = 10  # how far down the suggestions a right word is counted
_INVITED = 12  # silos a round, unless the study sets `sample`
_PASSES = 8  # over each word in a run, unless the study sets `local_epochs`
_ROUND_WORDS = 5000  # the most that a silo trains on in a round, likewise
_PROGRESS_WORDS = 100  # of a silo's training words, for each round's metrics
_TUNING_RATE, _TUNING_BATCH, _TUNING_WORDS = 0.05, 64, 200_000


class NextWordOptions(Options):
    target: str = Field("text", description="The column that holds the text, a message a row.")
    words: tuple[str, ...] = Field(
        min_length=SUGGESTIONS,
        max_length=MAX_WORDS,
        description="The public list of words to suggest, the commonest first. In a study file, "
        "`words_file` may name a file that holds them instead.",
        examples=[["the", "of", "and"]],
    )
    width: int = Field(32, ge=2, le=256, description="The length of a word's embedding.")
    personal: bool = Field(
        True, description="Fine-tune the final model in each silo, for use there alone."
    )

    @field_validator("words")
    @classmethod
    def _whole_words(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        words = folded(pl.Series(given, dtype=pl.String)).unique(maintain_order=True)
        # Public lists count "1st", "u.s" and emoji as words. No text is ever cut into those.
        is_word = words.str.contains(f"^{WORD}$")
        others = words.filter(~is_word)
        if is_word.sum() < max(len(others), SUGGESTIONS) and len(others):
            raise ValueError(
                f"{others[0][:40]!r} is not a word of letters and inner apostrophes, and too few "
                "entries are; list the words alone"
            )
        for phrase in others.filter(others.str.contains(r"\s")):
            raise ValueError(f"{phrase[:40]!r} is not a word; list each word apart, without spaces")
        return tuple(words.filter(is_word))


class NextWord(Learner[NextWordOptions]):
    """A silo's `local` holds its fine-tuned weights as "personal"."""

    defaults = Defaults("fedadam", 60, batch_size=128, learning_rate=0.5, server_learning_rate=0.03)
    default_metric = "accuracy"
    metric_names = ("loss", "perplexity", "accuracy", "accuracy_silo_mean", "top3_accuracy")

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        if analysis.features:
            raise CosiloError("Kind 'next_word' reads only the text. Remove [features].")
        if (batch := self.training.batch_size or 1) == "all" or int(batch) > _MAX_BATCH:
            raise CosiloError(f"Kind 'next_word' needs a batch_size of 1 to {_MAX_BATCH} words.")
        invited, options = max(_INVITED, 2 * agreed.min_silos), self.options
        # Not under [privacy], where sampling saves no cost and leaves more noise in the mean.
        if analysis.privacy is None and self.training.sample is None and agreed.silos > invited:
            self.training = self.training.model_copy(update={"sample": invited / agreed.silos})
        self.vocabulary = vocabulary = Vocabulary(options.words)
        self.network = WordNetwork(vocabulary, options.width)
        self.examples = FrameCache(lambda frame: vocabulary.examples(frame[options.target]))

    def features(self) -> list[Column]:
        return [Column(self.options.target, "text", verbatim=True)]

    def rules(self) -> list[Rule]:
        def pairs(frame: pl.DataFrame, rows: Rows) -> pl.DataFrame:
            return frame.filter(folded(frame[self.options.target]).str.count_matches(WORD) >= 2)

        return [Informative("a row of two or more words", "Add silos, or widen the filter.", pairs)]

    def sums(self) -> list[Sum]:
        self.rounds, self.evaluation = strategy_for(self), Evaluation(self)
        reveals = "the summed errors, on held-out rows, of the models that silos fine-tune and keep"
        self.personalise = Sum(self._personal_scores, reveals, name="personalise", exact=False)
        return [self.rounds.sum, *self.evaluation.sums, *[self.personalise] * self.options.personal]

    def run(self) -> Sums[Fit]:
        model = yield from self.rounds(self.start | {"rows": np.array(self.counts.rows)})
        fit = yield from self.evaluation.run(model)
        if not self.options.personal or not (sums := (yield from self.personalise(model))):
            return fit
        plot, found = cast(Curves, fit.outcome.plots["suggestions"]), self.metrics(sums)
        plot = replace(plot, lines=[*plot.lines, _hits("fine-tuned in each silo", sums)])
        metrics = {f"test_personal_{key}": found[key] for key in ("accuracy", "top3_accuracy")}
        return fit | Outcome(metrics=metrics, plots={"suggestions": plot})

    def fine_tuned(self, model: Arrays, rows: Rows) -> Arrays:
        """One gentle pass over the silo's own text, which it keeps: Wang et al., "Federated
        Evaluation of On-device Personalization" (2019)."""
        rng = rows.rng(self.training.seed)
        problem = WordProblem(self.network, self.examples(rows.train), rng)
        order, weights = rng.permutation(problem.size)[:_TUNING_WORDS], model["weights"].copy()
        for start in range(0, len(order), _TUNING_BATCH):
            batch = order[start : start + _TUNING_BATCH]
            weights -= _TUNING_RATE * len(batch) / _TUNING_BATCH * problem.gradient(weights, batch)
        rows.local["personal"] = weights
        return {"weights": weights}

    def _personal_scores(self, model: Arrays, rows: Rows) -> Arrays:
        tuned = self.fine_tuned(model, rows)
        return self.score(tuned, rows.test) if rows.tested else {}

    def initial(self, state: Arrays) -> Arrays:
        return {"weights": self.network.initial(self.training.seed)}

    def trainer(self, state: Arrays, rows: Rows) -> Problem:
        examples = self.examples(rows.train)
        rng = rows.rng(self.training.seed).spawn(1)[0]
        if self.training.local_epochs is None:
            # A silo that is asked often takes a part of its text, or it would learn it by heart.
            invited = self.agreed.invited(self.training.sample)
            turns = self.planned_rounds * invited / self.agreed.silos
            size = min(math.ceil(len(examples) * _PASSES / turns), _ROUND_WORDS, len(examples))
            examples = examples[rng.choice(len(examples), size, replace=False)]
        return WordProblem(self.network, examples, rng)

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        words = self.vocabulary.words
        contexts, prefixes = self.vocabulary.prompts(frame[self.options.target])
        best = np.full((frame.height, SUGGESTIONS), np.nan)
        for chunk, logits in self.network.logits(_weights(model), contexts):
            for row, scores in enumerate(logits, chunk.start):
                fitting = self.vocabulary.starting_with(prefixes[row])
                top = _highest(scores[fitting])
                best[row, : len(top)] = fitting[top]
        places = pl.DataFrame(best, orient="row", nan_to_null=True).cast(pl.Int64)
        found = {f"suggestion_{i}": words.gather(at) for i, at in enumerate(places, 1)}
        return pl.DataFrame({"prediction": found["suggestion_1"]} | found)

    def _scored(self, weights: Array, examples: Examples) -> Arrays:
        """Sums over every word but a row's first. A word outside the list is always wrong."""
        examples, unknown = examples[~examples.first], self.vocabulary.unknown
        ranks, loss = np.zeros(_RANKS + 1, np.int64), 0.0
        for chunk, logits in self.network.logits(weights, examples.contexts):
            words = examples.words[chunk]
            logits -= logits.max(axis=1, keepdims=True)
            own = logits[np.arange(len(words)), words]
            place = np.count_nonzero(logits[:, :unknown] >= own[:, None], axis=1) - 1
            place = np.where(words == unknown, _RANKS, place.clip(0, _RANKS))
            ranks += np.bincount(place, minlength=_RANKS + 1)
            loss += (np.log(np.exp(logits, out=logits).sum(axis=1)) - own).sum(dtype=np.float64)
        return {
            "ranks": ranks,
            "listed": np.array((examples.words != unknown).sum()),
            "loss": np.array(loss),
            "silo_accuracy": silo_score(ranks[0] / len(examples) if len(examples) else None),
        }

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        return self._scored(_weights(model), self.examples(frame))

    def training_score(self, model: Arrays, rows: Rows) -> Arrays:
        examples = self.examples(rows.train)
        examples = examples[~examples.first]
        return self._scored(model["weights"], examples[:: len(examples) // _PROGRESS_WORDS + 1])

    def metrics(self, sums: Arrays) -> dict[str, float]:
        if not (words := int(sums["ranks"].sum())):
            return {}
        loss = float(sums["loss"]) / words
        return {
            "accuracy": int(sums["ranks"][0]) / words,
            "top3_accuracy": int(sums["ranks"][:SUGGESTIONS].sum()) / words,
            "coverage": int(sums["listed"]) / words,
            "loss": loss,
            "perplexity": math.exp(min(loss, 100)),
        } | silo_mean("accuracy", sums["silo_accuracy"])

    def score_outcome(self, sums: Arrays) -> Outcome:
        title, lines = "Right word among the suggestions", [_hits("shared model", sums)]
        return Outcome(plots={"suggestions": Curves(title, "Suggestions", "Share of words", lines)})


def _weights(model: Arrays) -> Array:
    return model.get("local.personal", model["weights"])


def _highest(scores: Array) -> Array:
    top = np.argpartition(-scores, min(SUGGESTIONS, len(scores)) - 1)[:SUGGESTIONS]
    return top[np.argsort(-scores[top])]


def _hits(label: str, sums: Arrays) -> Line:
    shares = np.cumsum(sums["ranks"][:_RANKS]) / sums["ranks"].sum()
    return Line(label, [float(count) for count in range(1, _RANKS + 1)], shares.tolist())
