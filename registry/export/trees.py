"""The outputs of boosted trees, as ONNX's `TreeEnsemble`."""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import numpy_helper

from ...core.arrays import Arrays
from ...learning.methods.trees.forest import Bins, Forest, Split
from ...learning.methods.trees.trees import Trees
from .graph import DOUBLE, ML, Graph
from .inputs import Inputs

_BELOW, _MEMBER = 1, 6  # kinds of node
_TENSORS = {"nodes_splits": np.float64, "leaf_weights": np.float64, "nodes_modes": np.uint8}
_TENSORS["membership_values"] = np.float64


def _add_node(lists: dict[str, list[Any]], bins: Bins, split: Split) -> None:
    """Adds a split as a node, whose true branch is the left."""
    feature, left = split.feature, np.flatnonzero(split.left[:-1])
    is_category, edges = bins.is_category[feature], [-np.inf, *bins.edges[feature], np.inf]
    lists["nodes_featureids"].append(feature)
    lists["nodes_modes"].append(_MEMBER if is_category else _BELOW)
    lists["nodes_splits"].append(0 if is_category else edges[len(left)])
    lists["nodes_missing_value_tracks_true"].append(int(split.left[-1] and not is_category))
    if is_category:  # no set is empty, and NaN ends each
        lists["membership_values"] += [*(np.flatnonzero(split.left).tolist() or [-1]), np.nan]


def _add_tree(lists: dict[str, list[Any]], forest: Forest, tree: int, output: int) -> None:
    first_node, first_leaf = len(lists["nodes_modes"]), len(lists["leaf_weights"])
    parents: dict[int, tuple[str, int]] = {}  # of each leaf so far: the branch and the node
    for new, split in enumerate(forest.splits(tree), 1):
        _add_node(lists, forest.bins, split)
        node = first_node + new - 1
        if split.leaf in parents:
            branch, parent = parents[split.leaf]
            lists[f"nodes_{branch}nodeids"][parent], lists[f"nodes_{branch}leafs"][parent] = node, 0
        for branch, leaf in (("true", split.leaf), ("false", new)):
            parents[leaf] = branch, node
            lists[f"nodes_{branch}nodeids"].append(first_leaf + leaf)
            lists[f"nodes_{branch}leafs"].append(1)
    lists["tree_roots"].append(first_node)
    lists["leaf_weights"] += (values := forest.values(tree)[:, output].tolist())
    lists["leaf_targetids"] += [output] * len(values)


def trees(op: Graph, inputs: Inputs, method: Trees, model: Arrays) -> str:
    """A leaf adds to one output, so a tree of several classes is there once for each."""
    columns, cells = method.features(), []
    for column in columns:
        value = inputs.values[column.name]
        if column.levels:
            codes = inputs.merged_codes(columns, column)
            value = op("Gather", np.nan_to_num(codes, nan=len(column.levels)), value)
        cells.append(op.column(value))
    forest, baseline = Forest(Bins(columns, model), model), model["baseline"].astype(np.float64)
    lists: dict[str, list[Any]] = defaultdict(list)
    for tree, size in enumerate(model["sizes"]):
        baseline += forest.values(tree)[0] * (size == 0)  # which is a single leaf
        for output in range(len(baseline) * bool(size)):
            _add_tree(lists, forest, tree, output)
    if not lists:  # one row of zeros for each that is given
        nothing = op("Cast", op("IsNaN", cells[0]), to=DOUBLE)
        return op("Add", op("Mul", nothing, 0.0), baseline)
    attributes = {
        name: numpy_helper.from_array(np.array(own, _TENSORS[name])) if name in _TENSORS else own
        for name, own in lists.items()
    }
    matrix, width = op("Concat", *cells, axis=1), len(baseline)
    return op("Add", op("TreeEnsemble", matrix, domain=ML, n_targets=width, **attributes), baseline)
