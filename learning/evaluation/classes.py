"""The scores of several classes: a confusion matrix, and each class against the rest."""

from collections.abc import Sequence

import numpy as np

from ...core.results import SUPPRESSED, Table
from ..method import Array, Arrays
from .cuts import counted, cuts_of
from .scores import log_softmax
from .steps import unit_of


def _against_the_rest(logits: Array) -> Array:
    """The log odds of each class, accurate even where its chance rounds to 1."""
    logs, likeliest = log_softmax(logits), (np.arange(len(logits)), logits.argmax(axis=1))
    chances = np.exp(logs)
    chances[likeliest] = 0
    rest = 1 - chances
    rest[likeliest] = np.maximum(chances.sum(axis=1), 1e-300)
    return np.asarray(logs - np.log(rest))


def class_counts(logits: Array, labels: Array, model: Arrays) -> Array:
    each = zip(_against_the_rest(logits).T, cuts_of(model, logits.shape[1]), strict=True)
    return np.array([counted(odds, labels == k, cuts) for k, (odds, cuts) in enumerate(each)])


def class_sums(logits: Array, labels: Array, patients: Array) -> Arrays:
    """At a silo: the confusion matrix and squared errors. -1 is a class that the model lacks."""
    width, known = logits.shape[1], labels >= 0
    errors = np.exp(log_softmax(logits)) - (labels[:, None] == np.arange(width))
    cells = (labels.astype(np.int64) * width + logits.argmax(axis=1))[known]
    once = np.unique(patients[known] * width**2 + cells) % width**2
    confusion = [np.bincount(each, minlength=width**2).reshape(width, -1) for each in (cells, once)]
    squared = np.array([np.square(errors).sum() + (~known).sum(), len(labels)], np.float64)
    return {"confusion": np.array(confusion), "squared": squared}


def confusion_table(names: Sequence[str], confusion: Array, min_cell: int) -> Table:
    """Cells are rounded, and an empty one looks like a small one, so that neither accuracy nor
    another model's matrix gives a small cell by subtraction."""
    rows, patients = confusion
    unit = unit_of(rows.sum(), patients.sum(), min_cell)
    rounded = np.maximum(np.floor(rows / unit + 0.5), min_cell > 1) * unit
    cells = rounded.astype(np.int64).astype(object)
    cells[(patients < min_cell) & (min_cell > 1)] = SUPPRESSED
    keys = ["class", *(f"predicted={name}" for name in names)]
    return [dict(zip(keys, [n, *line], strict=True)) for n, line in zip(names, cells, strict=True)]
