"""A small feed-forward language model.

Bengio et al., "A Neural Probabilistic Language Model" (JMLR 2003), with one table of embeddings
for both input and output, as in Press and Wolf, "Using the Output Embedding to Improve Language
Models" (EACL 2017).
"""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ....core.arrays import Array
from ...training.trainer import Problem, shortened
from .vocabulary import CONTEXT, Examples, Vocabulary

CANDIDATES = 300  # about how many words, besides a batch's own, stand for the list in a step
_CHUNK = 1 << 19  # logits at a time, so that they stay in the cache
_NEGLIGIBLE = -30  # smaller logits give subnormal floats, which are many times slower
_LONGEST_GRADIENT = 1.0


class Parts(NamedTuple):
    embeddings: Array
    bias: Array  # for each word, and for the unknown one
    direct: Array
    inner: Array
    inner_bias: Array
    outer: Array


class WordNetwork:
    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self.words, self.width = len(vocabulary.words), width
        inputs, hidden = CONTEXT * width, 4 * width
        self._shapes = [
            (vocabulary.tokens, width),
            (self.words + 1,),
            (inputs, width),
            (inputs, hidden),
            (hidden,),
            (hidden, width),
        ]
        self._ends = [0, *accumulate(map(math.prod, self._shapes))]
        # Zipf's law on the list's order, with a tenth left for the words outside it.
        shares = 1 / (np.arange(self.words) + 3)
        self.prior = np.append(0.9 * shares / shares.sum(), 0.1)

    def parts(self, weights: Array) -> Parts:
        """Views of the flat weights."""
        spans = zip(pairwise(self._ends), self._shapes, strict=True)
        return Parts(*(weights[start:end].reshape(shape) for (start, end), shape in spans))

    def initial(self, seed: int) -> Array:
        rng = np.random.default_rng(seed)
        weights = np.zeros(self._ends[-1], np.float32)
        parts = self.parts(weights)
        parts.embeddings[:] = rng.normal(0, 0.1, parts.embeddings.shape)
        parts.bias[:] = np.log(self.prior)
        for layer in (parts.direct, parts.inner, parts.outer):
            layer[:] = rng.normal(0, len(layer) ** -0.5, layer.shape)
        return weights

    def logits(self, weights: Array, contexts: Array) -> Iterator[tuple[slice, Array]]:
        """The logits of the list and the unknown word, for a few contexts at a time."""
        parts = self.parts(weights)
        outputs = np.ascontiguousarray(parts.embeddings[: self.words + 1].T)
        rows = max(1, _CHUNK // self.words)
        for start in range(0, len(contexts), rows):
            chunk = slice(start, start + rows)
            logits = _forward(parts, contexts[chunk])[2] @ outputs
            logits += parts.bias
            yield chunk, logits


def _forward(parts: Parts, contexts: Array) -> tuple[Array, Array, Array]:
    inputs = parts.embeddings[contexts].reshape(len(contexts), -1)
    hidden = np.maximum(inputs @ parts.inner + parts.inner_bias, 0)
    return inputs, hidden, inputs @ parts.direct + hidden @ parts.outer


class WordProblem(Problem):
    """The log loss of each word, with the softmax taken over a sample of the list.

    Each sampled word is weighted by the inverse of its chance to be there, as in Jean et al., "On
    Using Very Large Target Vocabulary for Neural Machine Translation" (2015).
    """

    def __init__(self, network: WordNetwork, examples: Examples, rng: np.random.Generator) -> None:
        self.network, self.examples, self.rng = network, examples, rng
        self.size = len(examples)
        self.shares = np.bincount(examples.words, minlength=network.words + 1) / max(self.size, 1)
        self.chances = np.minimum(CANDIDATES * network.prior, 1)

    def gradient(self, weights: Array, batch: Array | slice) -> Array:
        parts, examples = self.network.parts(weights), self.examples[batch]
        count = len(examples)
        drawn = self.rng.random(len(self.chances)) < self.chances
        drawn[examples.words] = True
        candidates = np.flatnonzero(drawn)
        chances = 1 - (1 - self.chances[candidates]) * (1 - self.shares[candidates]) ** count
        offsets = np.log(chances).astype(np.float32)
        right = np.arange(count), np.searchsorted(candidates, examples.words)

        inputs, hidden, meaning = _forward(parts, examples.contexts)
        outputs = parts.embeddings[candidates]
        errors = meaning @ outputs.T
        errors += parts.bias[candidates] - offsets
        errors[right] += offsets[right[1]]  # a row's own word is there for certain
        errors -= errors.max(axis=1, keepdims=True)
        np.exp(np.maximum(errors, _NEGLIGIBLE, out=errors), out=errors)
        errors /= count * errors.sum(axis=1, keepdims=True)
        errors[right] -= 1 / count

        gradient = np.zeros_like(weights)
        into = self.network.parts(gradient)
        to_meaning = errors @ outputs
        to_hidden = to_meaning @ parts.outer.T * (hidden > 0)
        to_inputs = to_meaning @ parts.direct.T + to_hidden @ parts.inner.T
        into.embeddings[candidates] = errors.T @ meaning
        cells = examples.contexts[:, :, None] * self.network.width + np.arange(self.network.width)
        np.add.at(into.embeddings.ravel(), cells.ravel(), to_inputs.ravel())
        into.bias[candidates] = errors.sum(axis=0)
        into.direct[:] = inputs.T @ to_meaning
        into.inner[:] = inputs.T @ to_hidden
        into.inner_bias[:] = to_hidden.sum(axis=0)
        into.outer[:] = hidden.T @ to_meaning
        return shortened(gradient, _LONGEST_GRADIENT)
