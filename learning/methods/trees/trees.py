"""`trees`: gradient-boosted trees for binary, multiclass and numeric targets."""

import numpy as np
import polars as pl
from pydantic import Field

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ...disclosure.census import Census
from ...evaluation.predictor import Compare
from ...features.scaling import scaling
from ...method import outcome, study
from ...method.interface import merged
from ...method.sums import Agreement, Phase
from ...training.supervised import Supervised, TargetOptions
from ..regression.checks import refuse_keys
from .binning import Quantiles, Survey
from .boosting import BARREN, Boost, EvaluateTrees
from .forest import GROWN, Bins, Forest

MAX_LEAF_VALUES = 2_000_000  # in a forest, which is broadcast with every sum
MAX_TREE_BYTES = 1 << 29  # in the histograms of one tree
_PLOTTED = 30
_KEPT = (*GROWN, "edges", "edge_counts", "baseline", "importance", "classes")
_NOT_FOR_TREES = (
    *("strategy", "sample", "local_epochs", "batch_size"),
    *("server_learning_rate", "momentum", "mu"),
)


class TreeOptions(TargetOptions):
    leaves: int = Field(31, ge=2, le=1024, description="The most leaves in a tree.")
    depth: int = Field(6, ge=1, le=32, description="The most levels in a tree; each is one sum.")
    min_leaf: int = Field(
        20, ge=1, description="The fewest rows in a leaf, over all silos. Never under `min_cell`."
    )
    l2: float = Field(1.0, ge=0, description="Added to a leaf's curvature, to shrink its value.")
    pruning: float = Field(
        1.0,
        ge=0,
        description="A split must gain this many times what chance would give. 0 takes any gain.",
    )
    bins: int = Field(128, ge=2, le=255, description="The most bins of a numeric feature.")


class Trees(Supervised):
    Options = TreeOptions
    default_missing = "keep"

    def __init__(self, analysis: study.AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        assert isinstance(analysis.model, TreeOptions)
        self.options = analysis.model
        self.rounds = self.training.rounds or 100
        self.learning_rate = self.training.learning_rate or 0.1
        self.min_leaf = max(self.options.min_leaf, agreed.min_cell)
        refuse_keys(self.training, _NOT_FOR_TREES, "has no meaning for trees. Remove it.")
        if self.learning_rate > 1:
            raise CosiloError("For trees, learning_rate is a share of a step; set it to 1 or less.")
        for column in self.features():
            feature = analysis.features[column.name]
            if column.kind == "text":
                raise CosiloError(f"Feature {column.name!r} must be a number or list its levels.")
            if feature.knots or feature.missing == "impute":
                raise CosiloError(
                    f"Trees learn the shape of {column.name!r} and where its missing values "
                    'belong. Remove its knots and missing = "impute".'
                )
        self.check_size(0, 1)

    def check_size(self, bins: int, width: int) -> None:
        leaves = min(self.options.leaves, 2**self.options.depth)
        if self.rounds * leaves * width > MAX_LEAF_VALUES:
            raise CosiloError(
                f"The forest could hold over {MAX_LEAF_VALUES:,} values; lower rounds or leaves."
            )
        if 16 * bins * width * leaves > MAX_TREE_BYTES:
            raise CosiloError(
                f"One tree's histograms would take over {MAX_TREE_BYTES >> 20} MB. "
                "Lower bins or leaves, or use fewer features."
            )

    def phases(self) -> list[Phase]:
        return [
            Census(self, exact=True),
            Survey(self),
            Quantiles(self, self.options.bins),
            Boost(self),
            EvaluateTrees(self),
            Compare(self, exact=True),
        ]

    def model(self, state: Arrays) -> Arrays:
        return {name: state[name] for name in _KEPT if name in state} | scaling(state)

    def outputs(self, model: Arrays, frame: pl.DataFrame) -> Array:
        return Forest(Bins(self.features(), model), model).outputs(frame)

    def outcome(self, state: Arrays) -> outcome.Outcome:
        names, trees = [column.name for column in self.features()], len(state["sizes"])
        notes = []
        if state["_barren"] == BARREN:
            notes.append(
                f"Boosting ended with {trees} trees: no further split with {self.min_leaf} rows "
                "a side (min_leaf) gained more than chance would (pruning)."
            )
        shares = state["importance"] / (state["importance"].sum() or 1)
        ranked = [(names[i], float(shares[i])) for i in np.argsort(-shares, kind="stable")]
        labels, values = map(list, zip(*ranked[:_PLOTTED], strict=True))
        plot = outcome.ForestPlot("Feature importance", "Share of the gain", labels, values)
        table: outcome.Table = [{"feature": name, "share_of_gain": share} for name, share in ranked]
        own = outcome.Outcome(tables={"importance": table}, plots={"importance": plot}, notes=notes)
        return merged(super().outcome(state), own)
