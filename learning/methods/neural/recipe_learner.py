"""A model that a recipe trains, on any mix of images, text and other features."""

import hashlib
import traceback
from abc import abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ....core.arrays import nested, under
from ....core.errors import CosiloError
from ...cells.columns import Column
from ...features.scaling import scaling_key
from ...method import Agreement, AnalysisSettings, Array, Arrays, Rows, Sum, Sums
from ...training.learner import Defaults
from ...training.supervised import Target
from ...training.trainer import LocalSteps, Trainer, Update
from .array_runner import ArrayRunner
from .examples import ImageCache, Images, SiloExamples
from .logit_adjustment import logit_adjustment
from .neural import CHUNK, Neural
from .own_metrics import OwnMetrics
from .recipe import ArrayRecipe, BaseRecipe, LocalRound, Recipe
from .recipe_checks import check_recipe
from .runner import KEPT, Blueprint, Corrections, Runner, check_outputs

_PASSES_KEPT = 4  # the final scores go over the same rows several times
_LARGEST_BATCH = 256  # of images or texts that are scored


class Pass(NamedTuple):
    """What the network made of some rows."""

    outputs: Array
    sums: Arrays  # of the recipe's own metrics


class RecipeLearner(Neural[Target]):
    model_arrays = (*Neural.model_arrays, "buffer", "fixed", "frozen", "layout", "side", "shift")
    needs: tuple[str, ...] = ()  # packages besides PyTorch
    why_missing = "Install cosilo's `torch` extra"

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        self.media = [column for column in self.features() if column.kind == "text"]
        for name in (column.name for column in self.media):
            feature = analysis.features[name]
            if feature.missing not in (None, "drop") or feature.knots:
                raise CosiloError(f"features.{name}: images and text have no knots or imputation.")
        for column in (c for c in self.columns() if c.image and c.name in analysis.derive):
            raise CosiloError(f"The path of an image cannot be derived. Remove {column.name!r}.")
        self.recipe = recipe = self.make_recipe()
        recipe.task = self.task
        self.defaults = Defaults(
            **{key.name: getattr(recipe, key.name) for key in fields(Defaults)}
        )
        self.own_metrics = OwnMetrics(recipe.metrics, self.metric_names)
        self.metric_names += tuple(recipe.metrics)
        self._images = ImageCache()
        self._runner: tuple[Blueprint, Runner] | None = None
        self._passes: dict[bytes, Pass] = {}

    @abstractmethod
    def make_recipe(self) -> BaseRecipe: ...

    @cached_property
    def requirements(self) -> tuple[str, ...]:  # type: ignore[override]
        readers = ("pillow", "pydicom", "nibabel") * any(c.image for c in self.features())
        return *("torch",) * isinstance(self.recipe, Recipe), *self.needs, *readers

    def features(self) -> list[Column]:
        return [replace(c, required=c.required or c.kind == "text") for c in super().features()]

    def tabular(self) -> list[Column]:
        return [column for column in self.features() if column.kind != "text"]

    def sums(self) -> list[Sum]:
        check_recipe(recipe := self.recipe)
        if self.strategy == "scaffold" and self.options.kind != "torch":
            raise CosiloError(
                "SCAFFOLD needs plain gradient steps of one size, which a recipe need not take. "
                'Choose another strategy, such as "fedavgm".'
            )
        if self.strategy == "fedprox" and isinstance(recipe, ArrayRecipe):
            raise CosiloError(
                "FedProx cannot reach an ArrayRecipe's steps. Choose another strategy."
            )
        if getattr(recipe, "adjusts_labels", False) and self.task not in ("binary", "multiclass"):
            raise CosiloError("The recipe's `adjusts_labels` needs classes. Remove it.")
        return super().sums()

    def blueprint(self, state: Arrays) -> Blueprint:
        sizes, private = (len(self.design.names), self.width(state)), bool(self.analysis.privacy)
        return Blueprint(*sizes, self.training.seed, not self.media, private)

    def check_installed(self) -> None:
        for package in (name for name in ("torch", *self.needs) if find_spec(name) is None):
            raise CosiloError(f"The package {package} is not installed. {self.why_missing}.")

    def network(self, state: Arrays) -> Runner:
        """A new network, with the state's arrays in it if there are any yet.

        A PyTorch recipe's has the `module`, and an array recipe's its named `weights`.
        """
        runner: Runner
        if isinstance(self.recipe, ArrayRecipe):
            runner = ArrayRunner(self.recipe, self.blueprint(state))
        else:
            self.check_installed()
            from .torch_runner import TorchRunner

            assert isinstance(self.recipe, Recipe)
            runner = TorchRunner(self.recipe, self.blueprint(state))
        if "weights" in state:
            runner.load(state)
        return runner

    def runner(self, state: Arrays) -> Runner:
        """The run's one network, so that its frozen weights are loaded once."""
        plan = self.blueprint(state)
        if self._runner is None or self._runner[0] != plan:
            self._runner = plan, self.network(state)
        return self._runner[1]

    def initial(self, state: Arrays) -> Arrays:
        try:
            self._runner = None
            return self.runner(state).first(self.first_outputs(state))
        except CosiloError:
            raise
        except Exception:  # it has seen no row, so its text is safe to show
            raise CosiloError(
                "The network could not be built. Correct its code, or its settings.\n"
                + traceback.format_exc(-6)
            ) from None

    def first_outputs(self, state: Arrays) -> Array | None:
        return self.base_rates(state)

    def prepared(self) -> Sums[Arrays]:
        model = yield from super().prepared()
        adjusts = getattr(self.recipe, "adjusts_labels", False)
        return model | ({"base_rates": self.base_rates(model)} if adjusts else {})

    def carried(self, before: Arrays, after: Arrays) -> Arrays:
        return self.runner(before).followed(before, after) if under("buffer", after) else {}

    def targets(self, state: Arrays, frame: pl.DataFrame) -> Any:
        """The last part of each example. It is zero for rows that are only to be predicted."""
        labels = self.labels(state, frame) if self.target in frame else np.zeros(frame.height)
        return labels.astype(np.int64 if self.task == "multiclass" else np.float32)

    def column(self, cells: pl.Series, column: Column) -> Any:
        return Images(cells, self._images, column.outcome) if column.image else cells

    def examples_of(self, state: Arrays, frame: pl.DataFrame) -> SiloExamples:
        columns = [self.column(frame[column.name], column) for column in self.media]
        columns += [self.inputs(state, frame)] if self.design.names else []
        return SiloExamples([*columns, self.targets(state, frame)], frame.height)

    def training_examples(self, state: Arrays, rows: Rows) -> SiloExamples:
        return rows.remember(scaling_key(self, state), lambda: self.examples_of(state, rows.train))

    def trainer(self, state: Arrays, rows: Rows) -> Trainer:
        return _RecipeTrainer(self, state, rows)

    def batch_size(self) -> int:
        """How many examples are scored at once."""
        size = self.training.batch_size or self.defaults.batch_size
        return (
            min(_LARGEST_BATCH if size == "all" else size, _LARGEST_BATCH) if self.media else CHUNK
        )

    def evaluate(self, model: Arrays, examples: SiloExamples, scored: bool) -> Pass:
        runner, width, sums = self.runner(model), self.width(model), self.own_metrics.zeros()
        found = [np.zeros((0, width))]

        def read(outputs: Any, targets: Any) -> None:
            check_outputs(outputs.shape, len(targets), width)
            found.append(runner.array(outputs).reshape(-1, width))
            if scored:
                self.own_metrics.add(sums, outputs, targets, runner.array)

        runner.each_batch(model, examples, self.batch_size(), read)
        return Pass(np.vstack(found), sums)

    def passed(self, model: Arrays, frame: pl.DataFrame) -> Pass:
        """The network's pass over these rows. It is remembered for scoring, but not for a
        prediction, whose files may have changed since the last."""
        if self.outcomes() and self.outcomes()[0].name not in frame:
            return self.evaluate(model, self.examples_of(model, frame), False)
        digest = hashlib.sha256(frame.hash_rows().to_numpy().tobytes())
        for name, array in sorted((self.model(model) | under(KEPT, model)).items()):
            if name not in ("shift", "bounded"):  # which the network does not see
                digest.update(name.encode() + array.tobytes())
        if (found := self._passes.get(key := digest.digest())) is None:
            found = self.evaluate(model, self.examples_of(model, frame), True)
            self._passes = dict([*self._passes.items()][1 - _PASSES_KEPT :]) | {key: found}
        return found

    def outputs(self, model: Arrays, frame: pl.DataFrame) -> Array:
        return self.passed(model, frame).outputs + model.get("shift", 0)

    def before_predicting(self, model: Arrays) -> None:
        if self.recipe.kept and not under(KEPT, model):
            raise CosiloError(
                "Part of this model stays in each silo, so only a silo can predict with it: "
                "`cosilo silo predict`."
            )
        self._images = ImageCache()

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        if self.target not in frame:
            self.before_predicting(model)
        return super().predict(model, frame)

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        outputs, own = self.passed(model, frame)
        sums = self.score_outputs(model, outputs + model.get("shift", 0), self.labels(model, frame))
        return sums | nested("own", own)

    def metrics(self, sums: Arrays) -> dict[str, float]:
        return super().metrics(sums) | self.own_metrics.of(under("own", sums))

    def training_score(self, model: Arrays, rows: Rows) -> Arrays:
        """Scores a tenth of the images or texts, since all would add a third to each round."""
        every = min(10, rows.train.height // 32) if self.media else 1
        return self.score(model, rows.train.gather_every(max(every, 1)))

    def can_be_scored(self, model: Arrays) -> bool:
        """False if its package or base has changed, or if some of its weights are at the silos."""
        try:
            self.network(model)
        except Exception:  # the package's own code runs here, on the settings of an older version
            return False
        return not self.recipe.kept


@dataclass
class _RecipeTrainer(Trainer):
    method: RecipeLearner[Any]
    state: Arrays
    rows: Rows

    def train(self, weights: Array, steps: LocalSteps) -> Update:
        method, rows = self.method, self.rows
        state = self.state | {"weights": weights} | nested("local", rows.local)
        examples, drift, logits = method.training_examples(state, rows), None, None
        if method.strategy == "scaffold":
            steps.correct(drift := np.zeros_like(weights), weights)
        if "base_rates" in state:
            logits = logit_adjustment(examples.columns[-1], state["base_rates"])
        more = Corrections(method.training.mu * (method.strategy == "fedprox"), drift, logits)
        local = {name: array.copy() for name, array in under("recipe", rows.local).items()}
        round = LocalRound(
            rows.step, method.planned_rounds, steps.rate, examples, (), steps.rng.spawn(1)[0], local
        )
        update = method.runner(state).train(state, round, steps, more)
        own = nested("recipe", {name: np.array(array) for name, array in local.items()})
        return update._replace(local=update.local | own)
