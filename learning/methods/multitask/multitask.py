"""Many assays from one network: the trunk is shared, and a head may stay in its silo."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays, nested, under
from ....core.errors import CosiloError, DataError
from ...cells.columns import Column, exactly
from ...disclosure.assays import MIN_CLASS, Assays
from ...evaluation import scores
from ...evaluation.cuts import counted, cuts_of, with_cuts
from ...evaluation.exact import Evaluation
from ...features.frame_cache import FrameCache
from ...method import (
    Agreement,
    AnalysisSettings,
    Fit,
    Outcome,
    Predictor,
    Rows,
    Sum,
    Sums,
    seen_at_silo,
)
from ...method.outcome import Curves, ForestPlot, Line, Table
from ...method.rules import Informative, Rule, Suppressed
from ...method.sums import Measure
from ...training.learner import Defaults, Learner
from ...training.stopping import stops_early
from ...training.strategies import strategy_for
from ...training.validation import as_held_out, too_few
from .fingerprints import MAX_SMILES, Sparse, fingerprints, rdkit, scaffolds
from .network import AssayNetwork, AssayProblem
from .options import MultitaskOptions

_MAX_CURVES = 12
_HEAD_EPOCHS, _HEAD_BATCH = 3, 32
_NO_HEAD = (
    "This model shares no assay's head, so only a silo that trained one can predict. "
    "Run `cosilo silo predict` there."
)


class Multitask(Learner[MultitaskOptions]):
    """A silo's `local` holds "head.ASSAY" for each head of its own, and its `_private` assays."""

    model_arrays = ("weights", "shared", "reported", "mean_reported")
    requirements = ("rdkit",)
    default_metric = "auroc_silo_mean"
    defaults = Defaults(rounds=50, batch_size=32, learning_rate=0.5)

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        if analysis.features:
            raise CosiloError("Kind 'multitask' reads only the molecule. Remove [features].")
        options = self.options
        self.targets = list(options.targets)
        pooled = ("auroc", "loss") if self.targets else ()
        self.metric_names = ("auroc_silo_mean", "loss_silo_mean", *pooled)
        self.network = AssayNetwork(options.bits, options.hidden, len(self.targets))
        self.molecules = FrameCache(self._molecules)

    def features(self) -> list[Column]:
        return [Column(self.options.smiles, "text")]

    def outcomes(self) -> list[Column]:
        return [_assay(name, may_be_absent=True) for name in self.targets]

    def private_columns(self, names: tuple[str, ...]) -> list[Column]:
        return [_assay(name, may_be_absent=False) for name in names]

    def families(self, inputs: pl.DataFrame) -> pl.Series:
        return scaffolds(inputs[self.options.smiles])

    def versions(self) -> dict[str, str]:
        return {"rdkit": rdkit().__version__}

    def rules(self) -> list[Rule]:
        remedy = (
            "Name the assays in [model] targets, or as `private` in each silo's file, and check "
            "any [where] filter."
        )
        return [
            Suppressed(),
            Informative("a labelled molecule", remedy, self._labelled, drops=True),
        ]

    def _labelled(self, frame: pl.DataFrame, rows: Rows) -> pl.DataFrame:
        self.molecules(frame)  # an unreadable SMILES ends the run before any sum
        labels = (exactly(assay).is_not_null() for assay in self.assays(rows.private))
        return frame.filter(pl.any_horizontal(False, *labels))

    def _enrol(self, measure: Measure, shown: Arrays, rows: Rows) -> Arrays:
        rows.local.update(self._private(rows))
        return dict(measure(shown, rows))

    def sums(self) -> list[Sum]:
        self.clearance, self.rounds = Assays(self, self.targets), strategy_for(self)
        self.evaluation, self.watching = Evaluation(self), Assays(self, self.targets)
        self.clearance.sums[0].measure = partial(self._enrol, self.clearance.sums[0].measure)
        for sum in self.watching.sums:
            sum.measure = as_held_out(sum.measure)
        watching = self.watching.sums if stops_early(self) else []
        return [*watching, *self.clearance.sums, self.rounds.sum, *self.evaluation.sums]

    def _watched(self) -> Sums[Arrays]:
        """Which scores of the validation rows may be summed."""
        counts, cleared = self.counts, (yield from self.watching.run())
        if not self.counts.test_allowed:
            raise too_few(self)
        self.counts = counts
        return nested("validation", {name: cleared[name] for name in ("reported", "mean_reported")})

    def run(self) -> Sums[Fit]:
        cleared = (yield from self._watched()) if stops_early(self) else {}
        cleared |= yield from self.clearance.run()
        model = yield from self.rounds(self.start | cleared | {"rows": np.array(self.counts.rows)})
        return (yield from self.evaluation.run(model)) | Outcome(notes=self._notes(model))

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

    def _private(self, rows: Rows) -> Arrays:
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

    def trainer(self, state: Arrays, rows: Rows) -> AssayProblem:
        train, (shared, own) = rows.train, self._heads(seen_at_silo(state, rows))
        shared = {name: slot for name, slot in shared.items() if train[name].count()}
        own = {name: head for name, head in own.items() if train[name].count()}
        assays = (*shared, *own)
        molecules, labels = rows.remember(("assays", assays), lambda: self._examples(train, assays))
        rng = rows.rng(self.training.seed).spawn(1)[0]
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

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        if not (heads := self._all_heads(model)):
            raise CosiloError(_NO_HEAD)
        molecules, readable = fingerprints(frame[self.options.smiles], self.options.bits)
        layer = self.network.embedded(model["weights"], molecules)
        chances = {
            f"probability_{assay}": np.where(readable, scores.sigmoid(layer @ head), np.nan)
            for assay, head in heads.items()
        }
        first = next(iter(chances.values()))
        return pl.DataFrame({"prediction": first} | chances).cast(pl.Float64).fill_nan(None)

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        cuts, loss, own_scores = cuts_of(model, len(self.targets)), 0.0, []
        counts = np.zeros((len(cuts), 2, cuts.shape[1] + 1), np.int32)
        if "local.enrolled" in model:
            shared, own = self._heads(model)
            layer = self.network.embedded(model["weights"], self.molecules(frame))
            layer = layer.astype(np.float64)
            for assay, head in (own | self._all_heads(model)).items():
                measured = frame[assay].is_not_null().to_numpy()
                logits, labels = layer[measured] @ head, frame[assay].drop_nulls().to_numpy()
                losses = np.logaddexp(0, logits) - labels * logits
                if assay in shared and model["reported"][shared[assay]]:
                    counts[shared[assay]] = counted(logits, labels, cuts[shared[assay]])
                    loss += losses.sum()
                if MIN_CLASS <= labels.sum() <= len(labels) - MIN_CLASS:
                    own_scores.append((_exact_auroc(logits, labels), losses.mean()))
        means = np.mean(own_scores, axis=0) if own_scores and model["mean_reported"] else [None] * 2
        silo = dict(zip(("silo_auroc", "silo_loss"), map(scores.silo_score, means), strict=True))
        return {"counts": counts, "loss": np.array(loss)} | silo

    def final_scores(self, model: Arrays, rows: Rows) -> Arrays:
        """First fits the silo's own heads to the final trunk, which they have not yet seen."""
        problem, rng = self.trainer(model, rows), rows.rng(self.training.seed)
        for _ in range(_HEAD_EPOCHS if problem.names and rows.step == 0 else 0):
            for batch in np.array_split(
                rng.permutation(problem.size), problem.size // _HEAD_BATCH + 1
            ):
                problem.gradient(model["weights"], batch)
        rows.local.update(zip(problem.names, problem.own, strict=True))
        return super().final_scores(model, rows)

    def can_meet(self, champion: Predictor) -> bool:
        return type(champion) is type(self) and champion.columns() == self.columns()

    def scores_beside(self, model: Arrays, rows: Rows) -> tuple[Arrays, Arrays]:
        """On the shared heads alone, since a champion's own heads are not at hand."""
        assert self.champion is not None
        champion, old = self.champion
        # Today's counts decide what may be summed, not those of the champion's run.
        cleared = {"reported": model["reported"] & old["shared"], "mean_reported": np.array(False)}
        cleared |= nested("local", self._private(rows)) | with_cuts(model)
        same = rows.shared_test()
        return self.score(model | cleared, same), champion.score(old | cleared, same)

    @property
    def compared_metric(self) -> str:
        return self.metric.removesuffix("_silo_mean")

    def metrics(self, sums: Arrays) -> dict[str, float]:
        metrics = scores.silo_mean("auroc", sums["silo_auroc"])
        metrics |= scores.silo_mean("loss", sums["silo_loss"])
        if self.agreed.silos == 1 and metrics:
            # A silo comparing two models needs all its assays, not the heads that each shares.
            return metrics | {name.removesuffix("_silo_mean"): v for name, v in metrics.items()}
        if areas := [area for area in map(scores.auroc, sums["counts"]) if area is not None]:
            metrics["auroc"] = float(np.mean(areas))
            metrics["loss"] = float(sums["loss"] / sums["counts"].sum())
        return metrics

    def score_outcome(self, sums: Arrays) -> Outcome:
        table: Table = []
        areas: dict[str, float] = {}
        curves: list[Line] = []
        found = zip(self.targets, sums["counts"], sums.get("auroc", ()), strict=True)
        for target, counts, area in found:
            if scores.auroc(counts) is not None:
                area = float(area)
                areas[target] = area
                labels, active = int(counts.sum()), int(counts[1].sum())
                table.append({"assay": target, "labels": labels, "active": active, "auroc": area})
                roc = scores.curves_of({"counts": counts}).plots["roc"]
                assert isinstance(roc, Curves)
                if len(curves) < _MAX_CURVES:
                    curves.append(replace(roc.lines[0], label=target))
        if not areas:
            return Outcome()
        forest = ForestPlot("Shared assays", "AUROC", list(areas), list(areas.values()))
        rocs = Curves("ROC", "False positive rate", "True positive rate", curves, diagonal=True)
        return Outcome(tables={"assays": table}, plots={"assay_auroc": forest, "roc": rocs})

    def _notes(self, model: Arrays) -> list[str]:
        shared = [target for slot, target in enumerate(self.targets) if model["shared"][slot]]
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
        return notes


def _assay(name: str, *, may_be_absent: bool) -> Column:
    return Column(name, "binary", required=False, outcome=True, may_be_absent=may_be_absent)


def _exact_auroc(logits: Array, labels: Array) -> float:
    values, ranks = np.unique(logits.round(10), return_inverse=True)  # equal molecules must tie
    cells = ranks + len(values) * labels.astype(np.int64)
    return scores.auroc(np.bincount(cells, minlength=2 * len(values)).reshape(2, -1)) or 0.0
