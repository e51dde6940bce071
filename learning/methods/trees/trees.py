"""`trees`: gradient-boosted trees for binary, multiclass and numeric targets."""

from collections.abc import Collection

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ....core.results import Table
from ...cells.columns import without_text
from ...evaluation.exact import Evaluation
from ...features.moments import Moments
from ...features.scaling import SCALING, target_scaling
from ...method import Agreement, AnalysisSettings, Array, Arrays, Fit, Outcome, Rows, Sum, Sums
from ...method.outcome import ForestPlot
from ...training.supervised import Supervised
from .binning import Quantiles
from .boosting import Boost, walked_rows, walked_scores
from .forest import BINNING, GROWN, Bins, Forest
from .options import TreeOptions

MAX_ROWS = 30_000_000
MAX_LEAF_VALUES = 2_000_000  # in a forest, which is broadcast with every sum
MAX_TREE_BYTES = 1 << 29  # in the histograms of one tree
_PLOTTED = 30


class Trees(Supervised[TreeOptions]):
    default_missing = "keep"
    why_unused = "has no meaning for trees. Remove it."
    model_arrays = (*SCALING, *GROWN, *BINNING, "baseline", "importance", "classes")
    feature_keys = ("grid",)

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        self.rounds = self.training.rounds or 100
        self.learning_rate = self.training.learning_rate or 0.1
        self.min_leaf = max(self.options.min_leaf, agreed.min_cell)
        if self.learning_rate > 1:
            raise CosiloError("For trees, learning_rate is a share of a step; set it to 1 or less.")
        for column in without_text(self.features()):
            feature = analysis.features[column.name]
            if feature.knots or feature.missing == "impute":
                raise CosiloError(
                    f"Trees learn the shape of {column.name!r} and where its missing values "
                    'belong. Remove its knots and missing = "impute".'
                )
        self.check_size(0, 1)

    def check_forest(self, values: int) -> None:
        if values > MAX_LEAF_VALUES:
            raise CosiloError(
                f"The forest could hold over {MAX_LEAF_VALUES:,} values; lower rounds or leaves."
            )

    def check_size(self, bins: int, width: int) -> None:
        leaves = min(self.options.leaves, 2**self.options.depth)
        self.check_forest(self.rounds * leaves * width)
        if 16 * bins * width * leaves > MAX_TREE_BYTES:
            raise CosiloError(
                f"One tree's histograms would take over {MAX_TREE_BYTES >> 20} MB. "
                "Lower bins or leaves, or use fewer features."
            )

    def settings(self) -> Collection[str]:
        return "rounds", "learning_rate", "warm_start", "metric", "stop_at", "patience"

    def sums(self) -> list[Sum]:
        self.moments = Moments(
            lambda _, rows: [rows.train[self.target].to_numpy()], "the target", "survey"
        )
        self.quantiles = Quantiles(self, self.options.bins)
        self.boost = Boost(self, self.rounds, self.learning_rate, self.min_leaf)
        self.evaluation = Evaluation(self, exact=True)
        survey = [self.moments.sum] if self.task == "regression" else []
        return [*survey, *self.quantiles.abreast.sums, self.boost.sum, *self.evaluation.sums]

    def _baseline(self, state: Arrays) -> Sums[Arrays]:
        if self.task == "regression":
            (mean,), (deviation,) = yield from self.moments.run()
            return {"baseline": np.zeros(1)} | target_scaling(mean, deviation)
        return {"baseline": self.base_rates(state)}

    def run(self) -> Sums[Fit]:
        if self.counts.rows > MAX_ROWS:
            raise CosiloError(f"Trees take at most {MAX_ROWS:,} rows; narrow [where].")
        state = self.counted()
        if not self.start:  # a warm start keeps its own baseline and bins
            state = state | (yield from self._baseline(state))
            state |= yield from self.quantiles.run(self.counts.usable)
        self.check_size(int(Bins(self.features(), state).counts.sum()), self.width(state))
        state = yield from self.boost(state)
        about = self.left_out() | self._ending(state) | self.importance(state)
        return (yield from self.evaluation.run(state, about))

    def final_scores(self, model: Arrays, rows: Rows) -> Arrays:
        return walked_scores(self, model, rows)

    def scored_rows(self, model: Arrays, frame: pl.DataFrame, rows: Rows) -> tuple[Array, Array]:
        return walked_rows(self, model, rows, frame)

    def outputs(self, model: Arrays, frame: pl.DataFrame) -> Array:
        return Forest(Bins(self.features(), model), model).outputs(frame)

    def _ending(self, state: Arrays) -> Outcome:
        note = (
            f"Boosting ended with {len(state['sizes'])} trees: no further split with "
            f"{self.min_leaf} rows a side (min_leaf) gained more than chance would (pruning)."
        )
        return Outcome(notes=[note] if state["barren"] else [])

    def importance(self, state: Arrays) -> Outcome:
        names = [column.name for column in self.features()]
        shares = state["importance"] / (state["importance"].sum() or 1)
        ranked = [(names[i], float(shares[i])) for i in np.argsort(-shares, kind="stable")]
        labels, values = map(list, zip(*ranked[:_PLOTTED], strict=True))
        plot = ForestPlot("Feature importance", "Share of the gain", labels, values)
        table: Table = [{"feature": name, "share_of_gain": share} for name, share in ranked]
        return Outcome(tables={"importance": table}, plots={"importance": plot})
