"""Many assays from one network: the trunk is shared, and a head may stay in its silo."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays, nested, under
from ....core.errors import CosiloError, DataError
from ...cells.columns import Column, exactly
from ...cells.faults import MAP
from ...disclosure.assays import Assays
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
from ...method.rules import Informative, Rule, Suppressed
from ...method.sums import Measure
from ...training.learner import Defaults, Learner
from ...training.stopping import stops_early
from ...training.strategies import strategy_for
from ...training.validation import as_held_out, too_few
from .fingerprints import DESCRIPTORS, MAX_SMILES, Sparse, fingerprints, rdkit, scaffolds
from .labels import ERRORS, ScoredAssay, coded, error_metrics, moments, units_of
from .network import AssayNetwork, AssayProblem
from .options import MultitaskOptions
from .pooled_scores import assay_metrics, assay_tables

_HEAD_EPOCHS, _HEAD_BATCH, _HEAD_DAMPING = 3, 32, 0.3
_NOT_BINARY = (
    "a cell that is not 0 or 1, yes or no, true or false. If it holds numbers, list it under "
    f"`measured`: in the study, or for a private assay in the silo's file. Or {MAP}."
)
_NO_HEAD = (
    "This model shares no assay's head, so only a silo that trained one can predict. "
    "Run `cosilo silo predict` there."
)


class Multitask(Learner[MultitaskOptions]):
    """A silo's `local` holds "head.ASSAY" for each head of its own, and its `_private` assays.

    A measured assay has a center and a scale: in the model's "units.ASSAY" if its head is shared,
    and else under that name in `local`.
    """

    model_arrays = ("weights", "shared", "reported", "mean_reported", "units")
    requirements = ("rdkit",)
    default_metric = "auroc_silo_mean"
    defaults = Defaults(rounds=50, batch_size=32, learning_rate=0.5)

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        if analysis.features:
            raise CosiloError("Kind 'multitask' reads only the molecule. Remove [features].")
        options = self.options
        self.targets = list(options.targets)
        self.measured = [target for target in self.targets if target in options.measured]
        self.metric_names = ("auroc_silo_mean", "loss_silo_mean", *("loss",) * bool(self.targets))
        self.metric_names += ("auroc",) * (self.measured != self.targets)
        self.metric_names += ("rmse", "r2") * bool(self.measured)
        if self.measured and self.measured == self.targets:
            self.default_metric = "rmse"
        inputs = options.bits + len(DESCRIPTORS) * options.descriptors
        self.network = AssayNetwork(inputs, options.hidden, len(self.targets))
        self.molecules = FrameCache(self._molecules)

    def features(self) -> list[Column]:
        return [Column(self.options.smiles, "text")]

    def outcomes(self) -> list[Column]:
        return [_assay(name, self.measured, may_be_absent=True) for name in self.targets]

    def private_columns(self, names: Sequence[str], measured: Sequence[str]) -> list[Column]:
        """The study says what its own targets hold."""
        numbers = [*self.measured, *(name for name in measured if name not in self.targets)]
        return [_assay(name, numbers, may_be_absent=False) for name in names]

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
        for assay in self.assays(rows.private):
            if rows.train[assay].dtype == pl.String:
                rows.local[f"units.{assay}"] = units_of(moments(rows.train[assay]))
        return dict(measure(shown, rows))

    def _spreads(self, shown: Arrays, rows: Rows) -> Arrays:
        shared = self._heads(seen_at_silo(shown, rows))[0]
        return {
            "moments": np.array([moments(rows.train[a]) * (a in shared) for a in self.measured])
        }

    def sums(self) -> list[Sum]:
        self.clearance, self.rounds = Assays(self, self.targets), strategy_for(self)
        self.evaluation, self.watching = Evaluation(self), Assays(self, self.targets)
        self.clearance.sums[0].measure = partial(self._enrol, self.clearance.sums[0].measure)
        for sum in self.watching.sums:
            sum.measure = as_held_out(sum.measure)
        watching = self.watching.sums if stops_early(self) else []
        reveals = "the number, mean and spread of the values of each shared, measured assay"
        spreads = Sum(self._spreads, reveals, name="scale", exact=False)
        self.spreads = [spreads] if self.measured else []
        before = [*watching, *self.clearance.sums, *self.spreads]
        return [*before, self.rounds.sum, *self.evaluation.sums]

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
        for spreads in self.spreads:
            total = yield from spreads({"shared": cleared["shared"]})
            units = dict(zip(self.measured, map(units_of, total["moments"]), strict=True))
            cleared |= nested("units", units)
        model = yield from self.rounds(self.start | cleared | {"rows": np.array(self.counts.rows)})
        return (yield from self.evaluation.run(model)) | Outcome(notes=self._notes(model))

    def _fingerprints(self, frame: pl.DataFrame) -> tuple[Sparse, Array]:
        options = self.options
        return fingerprints(frame[options.smiles], options.bits, options.descriptors)

    def _molecules(self, frame: pl.DataFrame) -> Sparse:
        smiles = frame[self.options.smiles]
        molecules, readable = self._fingerprints(frame)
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

    def _all_units(self, model: Arrays) -> Arrays:
        """The center and the scale of each measured assay that is known here."""
        shared = self._heads(model)[0]
        pooled = {assay: units for assay, units in under("units", model).items() if assay in shared}
        return under("local.units", model) | pooled

    def initial(self, state: Arrays) -> Arrays:
        return {"weights": self.network.initial(self.training.seed)}

    def trainer(self, state: Arrays, rows: Rows) -> AssayProblem:
        return self._problem(state, rows, 1 - rows.step / self.planned_rounds)

    def _problem(self, state: Arrays, rows: Rows, left: float) -> AssayProblem:
        train, (shared, own) = rows.train, self._heads(model := seen_at_silo(state, rows))
        shared = {name: slot for name, slot in shared.items() if train[name].count()}
        own = {name: head for name, head in own.items() if train[name].count()}
        assays = (*shared, *own)
        units = self._all_units(model)
        key = "assays", assays, *(array.tobytes() for array in units.values())
        molecules, labels, values = rows.remember(key, lambda: self._examples(train, assays, units))
        rng = rows.rng(self.training.seed).spawn(1)[0]
        heads, rate = nested("head", own), self.learning_rate(state)
        slots = list(shared.values())
        return AssayProblem(self.network, molecules, labels, values, slots, heads, rate, rng, left)

    def _examples(self, frame: pl.DataFrame, assays: Sequence[str], units: Arrays) -> list[Sparse]:
        from scipy.sparse import csc_array, hstack

        columns = [[csc_array((frame.height, 0), dtype=np.float32)] * 2]
        for assay in assays:
            both = coded(frame[assay], *units.get(assay, ()))
            columns.append([csc_array(column[:, None], dtype=np.float32) for column in both])
        labels, values = (hstack(parts).tocsr() for parts in zip(*columns, strict=True))
        labelled = np.flatnonzero(np.diff(labels.indptr))
        return [self.molecules(frame)[labelled], labels[labelled], values[labelled]]

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        if not (heads := self._all_heads(model)):
            raise CosiloError(_NO_HEAD)
        molecules, readable = self._fingerprints(frame)
        layer = self.network.embedded(model["weights"], molecules)
        units, columns = self._all_units(model), {}
        for assay, head in heads.items():
            outputs = np.where(readable, layer @ head, np.nan)
            if assay in units:
                columns[f"value_{assay}"] = units[assay][0] + units[assay][1] * outputs
            else:
                columns[f"probability_{assay}"] = scores.sigmoid(outputs)
        first = next(iter(columns.values()))
        return pl.DataFrame({"prediction": first} | columns).cast(pl.Float64).fill_nan(None)

    def _scored(self, model: Arrays, frame: pl.DataFrame) -> Iterator[ScoredAssay]:
        units, layer = self._all_units(model), self.molecules(frame)
        layer = self.network.embedded(model["weights"], layer).astype(np.float64)
        for assay, head in (self._heads(model)[1] | self._all_heads(model)).items():
            cells, outputs = frame[assay].drop_nulls(), layer[frame[assay].is_not_null()] @ head
            yield ScoredAssay(assay, cells, outputs, units.get(assay))

    def assay_scores(self, model: Arrays, frame: pl.DataFrame) -> dict[tuple[str, str], float]:
        trained, found = self._all_heads(model), {}
        for scored in (s for s in self._scored(model, frame) if s.assay in trained and s.is_enough):
            if scored.units is None:
                found[scored.assay, "auroc"] = scored.auroc()
            else:
                found[scored.assay, "rmse"] = error_metrics(scored.errors())["rmse"]
        return found

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        cuts, loss, areas, means = cuts_of(model, len(self.targets)), 0.0, [], []
        counts = np.zeros((len(cuts), 2, cuts.shape[1] + 1), np.int32)
        errors, shared = np.zeros((len(self.measured), ERRORS)), self._heads(model)[0]
        for scored in self._scored(model, frame) if "local.enrolled" in model else ():
            slot, losses = shared.get(scored.assay), scored.losses()
            if slot is not None and model["reported"][slot]:
                loss += losses.sum()
                if scored.units is None:
                    counts[slot] = counted(scored.outputs, scored.cells.to_numpy(), cuts[slot])
                else:
                    errors[self.measured.index(scored.assay)] = scored.errors()
            if scored.is_enough:
                means.append(losses.mean())
                areas += [scored.auroc()] if scored.units is None else []
        sums = {"counts": counts, "errors": errors, "loss": np.array(loss)}
        allowed = np.broadcast_to(model["mean_reported"], 2)
        for name, own, may in zip(("auroc", "loss"), (areas, means), allowed, strict=True):
            sums[f"silo_{name}"] = scores.silo_score(float(np.mean(own)) if own and may else None)
        return sums

    def final_scores(self, model: Arrays, rows: Rows) -> Arrays:
        """First fits the silo's own heads to the final trunk, which they have not yet seen."""
        problem, rng = self._problem(model, rows, _HEAD_DAMPING), rows.rng(self.training.seed)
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
        """Scores the shared heads alone, since a champion's own heads are not at hand."""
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
        return assay_metrics(sums, is_alone=self.agreed.silos == 1)

    def score_outcome(self, sums: Arrays) -> Outcome:
        return assay_tables(sums, self.targets, self.measured)

    def _notes(self, model: Arrays) -> list[str]:
        shared = [target for slot, target in enumerate(self.targets) if model["shared"][slot]]
        notes = []
        if kept := [target for target in self.targets if target not in shared]:
            notes.append(
                "Too few silos (min_silos) hold these targets, or a class of theirs is small "
                f"(min_cell), so their heads stayed in the silos: {', '.join(kept)}."
            )
        if shared:
            what = "value" if shared[0] in self.measured else "probability"
            notes.append(f"The column `prediction` is the {what} for {shared[0]}.")
        else:
            notes.append(_NO_HEAD)
        return notes


def _assay(name: str, measured: Sequence[str], *, may_be_absent: bool) -> Column:
    column = Column(name, "binary", required=False, outcome=True, may_be_absent=may_be_absent)
    if name in measured:
        return replace(column, kind="text", censored=True)
    return replace(column, not_binary=_NOT_BINARY)
