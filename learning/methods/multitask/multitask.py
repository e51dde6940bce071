"""Many assays from one network: the trunk is shared, and a head may stay in its silo."""

from dataclasses import replace
from typing import Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from ....core.arrays import Array, Arrays, nested, under
from ....core.errors import CosiloError, DataError
from ...cells.columns import Column
from ...disclosure.assays import MIN_CLASS, AssayCompare, AssayCount, AssayEvaluate
from ...evaluation.predictor import evaluation
from ...evaluation.scores import (
    BINS,
    auroc,
    curves_of,
    score_counts,
    sigmoid,
    silo_mean,
    silo_score,
)
from ...features.frame_cache import FrameCache
from ...method import study
from ...method.interface import merged
from ...method.outcome import Curves, ForestPlot, Line, Outcome, Table
from ...method.sums import Agreement, Phase, Rows
from ...training.learner import Defaults, Learner, Problem
from ...training.strategies import strategy_for
from .fingerprints import MAX_SMILES, Sparse, fingerprints, rdkit
from .network import AssayNetwork, AssayProblem

MAX_TARGETS = 1000
_MAX_CURVES = 12
_NO_HEAD = (
    "This model shares no assay's head, so only a silo that trained one can predict. "
    "Run `cosilo silo predict` there."
)


class MultitaskOptions(study.Options):
    smiles: str = Field("smiles", description="The column that holds each molecule as SMILES.")
    targets: tuple[str, ...] = Field(
        (),
        max_length=MAX_TARGETS,
        description="The 0/1 assays whose heads may be shared. A silo may lack any of them, and "
        "may add private ones in its own file.",
    )
    bits: int = Field(4096, ge=64, le=65536, description="The length of a fingerprint.")
    hidden: int = Field(64, ge=1, le=1024, description="The width of the shared layer.")

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len({self.smiles, *self.targets}) <= len(self.targets):
            raise ValueError("a column is named twice in smiles and targets; name each once")
        return self


class Multitask(Learner):
    """A silo's `local` holds "head.ASSAY" for each head of its own, and its `enrolment`."""

    Options = MultitaskOptions
    requirements = ("rdkit",)
    default_metric = "auroc_silo_mean"
    defaults = Defaults(rounds=50, batch_size=32, learning_rate=0.5)

    def __init__(self, analysis: study.AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        assert isinstance(analysis.model, MultitaskOptions)
        if analysis.features:
            raise CosiloError("Kind 'multitask' reads only the molecule. Remove [features].")
        self.options = options = analysis.model
        self.targets = list(options.targets)
        self.network = AssayNetwork(options.bits, options.hidden, len(self.targets))
        self.molecules = FrameCache(self._molecules)

    def features(self) -> list[Column]:
        return [Column(self.options.smiles, "text")]

    def outcomes(self) -> list[Column]:
        return [_assay(name, may_be_absent=True) for name in self.targets]

    def private_columns(self, names: tuple[str, ...]) -> list[Column]:
        return [_assay(name, may_be_absent=False) for name in names]

    def versions(self) -> dict[str, str]:
        return {"rdkit": rdkit().__version__}

    def phases(self) -> list[Phase]:
        return [AssayCount(self), strategy_for(self), AssayEvaluate(self), AssayCompare(self)]

    def _molecules(self, frame: pl.DataFrame) -> Sparse:
        smiles = frame[self.options.smiles]
        molecules, readable = fingerprints(smiles, self.options.bits)
        if not readable.all():
            first = int(readable.argmin())
            raise DataError(
                f"Column {smiles.name!r} holds a SMILES that RDKit cannot read, or one of over "
                f"{MAX_SMILES} characters. Correct it or remove its row.",
                f"{(~readable).sum()} in all; the first is {smiles[first][:80]!r}.",
            )
        return molecules

    def assays(self, private: tuple[str, ...]) -> list[str]:
        """The study's targets, then a silo's private assays."""
        return list(dict.fromkeys([*self.targets, *private]))

    def enrolment(self, rows: Rows) -> Arrays:
        """For `local`: tells `score`, which sees no `Rows`, which assays are private."""
        yes = np.array(True)
        return nested("private", dict.fromkeys(rows.private, yes)) | {"enrolled": yes}

    def _heads(self, model: Arrays) -> tuple[dict[str, int], Arrays]:
        """The slot of each shared head, and the heads of all other assays known here."""
        private, trained = under("local.private", model), under("local.head", model)
        shared = {
            target: slot
            for slot, target in enumerate(self.targets)
            if model["shared"][slot] and target not in private
        }
        blank = np.zeros(self.options.hidden + 1, np.float32)
        others = (assay for assay in self.assays(tuple(sorted(private))) if assay not in shared)
        return shared, {assay: trained.get(assay, blank) for assay in others}

    def _all_heads(self, model: Arrays) -> Arrays:
        """The heads that have been trained and can be had here, the shared ones first."""
        shared, own = self._heads(model)
        heads = self.network.parts(model["weights"])[2]
        trained = under("local.head", model)
        return {name: heads[slot] for name, slot in shared.items()} | {
            name: head for name, head in own.items() if name in trained
        }

    def initial(self, state: Arrays) -> Arrays:
        return {"weights": self.network.initial(self.training.seed)}

    def problem(self, state: Arrays, rows: Rows, local: Arrays) -> Problem:
        train, enrolment = rows.train, self.enrolment(rows)
        shared, own = self._heads(state | nested("local", local | enrolment))
        shared = {name: slot for name, slot in shared.items() if train[name].count()}
        own = {name: head for name, head in own.items() if train[name].count()}
        assays = (*shared, *own)
        molecules, labels = rows.remember(("assays", assays), lambda: self._examples(train, assays))
        rng = rows.rng(self.training.seed, state["step"]).spawn(1)[0]
        heads, rate = nested("head", own), self.learning_rate(state)
        slots = list(shared.values())
        return AssayProblem(self.network, molecules, labels, slots, heads, rate, rng)

    def _examples(self, frame: pl.DataFrame, assays: tuple[str, ...]) -> tuple[Sparse, Sparse]:
        from scipy.sparse import csc_array, hstack

        columns = [csc_array((frame.height, 0), dtype=np.float32)]
        for assay in assays:
            signs = (2 * frame[assay] - 1).fill_null(0).cast(pl.Float32)
            columns.append(csc_array(signs.to_numpy()[:, None]))
        labels = hstack(columns).tocsr()
        labelled = np.flatnonzero(np.diff(labels.indptr))
        return self.molecules(frame)[labelled], labels[labelled]

    def model(self, state: Arrays) -> Arrays:
        return {name: state[name] for name in ("weights", "shared", "reported", "mean_reported")}

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        if not (heads := self._all_heads(model)):
            raise CosiloError(_NO_HEAD)
        molecules, readable = fingerprints(frame[self.options.smiles], self.options.bits)
        layer = self.network.embedded(model["weights"], molecules)
        chances = {
            f"probability_{assay}": np.where(readable, sigmoid(layer @ head), np.nan)
            for assay, head in heads.items()
        }
        first = next(iter(chances.values()))
        return pl.DataFrame({"prediction": first} | chances).cast(pl.Float64).fill_nan(None)

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        counts, loss, areas = np.zeros((len(self.targets), 2, BINS), np.int64), 0.0, []
        if "local.enrolled" in model:
            shared, own = self._heads(model)
            layer = self.network.embedded(model["weights"], self.molecules(frame))
            for assay, head in (own | self._all_heads(model)).items():
                measured = frame[assay].is_not_null().to_numpy()
                logits, labels = layer[measured] @ head, frame[assay].drop_nulls().to_numpy()
                if assay in shared and model["reported"][shared[assay]]:
                    counts[shared[assay]] = score_counts(logits, labels)
                    loss += (np.logaddexp(0, logits) - labels * logits).sum()
                if MIN_CLASS <= labels.sum() <= len(labels) - MIN_CLASS:
                    areas.append(_exact_auroc(logits, labels))
        mean = float(np.mean(areas)) if areas and model["mean_reported"] else None
        return {"counts": counts, "loss": np.array(loss), "silo_auroc": silo_score(mean)}

    @property
    def compared_metric(self) -> str:
        return self.metric.removesuffix("_silo_mean")

    def metrics(self, sums: Arrays) -> dict[str, float]:
        metrics = silo_mean("auroc", sums["silo_auroc"])
        if self.agreed.silos == 1:
            # A silo comparing two models needs all its assays, not the heads that each shares.
            return metrics | {name.removesuffix("_silo_mean"): v for name, v in metrics.items()}
        if areas := [area for area in map(auroc, sums["counts"]) if area is not None]:
            metrics["auroc"] = float(np.mean(areas))
            metrics["loss"] = float(sums["loss"] / sums["counts"].sum())
        return metrics

    def score_outcome(self, sums: Arrays) -> Outcome:
        table: Table = []
        areas: dict[str, float] = {}
        curves: list[Line] = []
        for target, counts in zip(self.targets, sums["counts"], strict=True):
            if (area := auroc(counts)) is not None:
                areas[target] = area
                labels, active = int(counts.sum()), int(counts[1].sum())
                table.append({"assay": target, "labels": labels, "active": active, "auroc": area})
                roc = curves_of({"counts": counts}).plots["roc"]
                assert isinstance(roc, Curves)
                if len(curves) < _MAX_CURVES:
                    curves.append(replace(roc.lines[0], label=target))
        if not areas:
            return Outcome()
        forest = ForestPlot("Shared assays", "AUROC", list(areas), list(areas.values()))
        rocs = Curves("ROC", "False positive rate", "True positive rate", curves, diagonal=True)
        return Outcome(tables={"assays": table}, plots={"assay_auroc": forest, "roc": rocs})

    def outcome(self, state: Arrays) -> Outcome:
        shared = [target for slot, target in enumerate(self.targets) if state["shared"][slot]]
        notes = []
        if kept := [target for target in self.targets if target not in shared]:
            notes.append(
                "Too few silos (min_silos) hold these targets, or a class of theirs is small "
                f"(min_cell), so their heads stayed in the silos: {', '.join(kept)}."
            )
        if shared:
            notes.append(f"The column `prediction` is the probability for {shared[0]}.")
        else:
            notes.append(_NO_HEAD)
        return merged(evaluation(self, state), Outcome(notes=notes))


def _assay(name: str, *, may_be_absent: bool) -> Column:
    return Column(name, "binary", required=False, outcome=True, may_be_absent=may_be_absent)


def _exact_auroc(logits: Array, labels: Array) -> float:
    values, ranks = np.unique(logits, return_inverse=True)
    cells = ranks + len(values) * labels.astype(np.int64)
    return auroc(np.bincount(cells, minlength=2 * len(values)).reshape(2, -1)) or 0.0
