"""SCAFFOLD: Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated
Learning" (ICML 2020), with option II and silos weighted by their size.

Each silo keeps c_i, its mean gradient when it last trained, and steps along g - c_i + c, where c
is the weighted mean of every silo's c_i, whether or not that silo is in the round.
"""

import numpy as np

from ...core.arrays import Array, Arrays
from ..method.sums import Rows
from .fedavg import FedAvg


class Scaffold(FedAvg):
    reveals = f"{FedAvg.reveals}, and the weighted changes to their mean gradients"

    def begin(self, state: Arrays) -> Arrays:
        state = super().begin(state)
        zeros = np.zeros_like(state["weights"])
        return state | {"control": zeros, "_control_sum": zeros}

    def correct(self, gradient: Array, weights: Array, state: Arrays, local: Arrays) -> None:
        gradient += state["control"]
        if "control" in local:
            gradient -= local["control"]

    def extras(
        self, change: Array, taken: int, size: int, state: Arrays, local: Arrays
    ) -> tuple[Arrays, Arrays]:
        if taken == 0:
            return {"control": np.zeros_like(change)}, {}
        shift = -change / (taken * self.learner.learning_rate(state)) - state["control"]
        return {"control": size * shift}, {"control": local.get("control", 0) + shift}

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        given, local = super().contribute(state, rows, local)
        return given | {"rows": np.array(rows.train.height)}, local

    def apply(self, state: Arrays, change: Array, total: Arrays) -> Arrays:
        # The examples of all silos, absent ones too; a row may hold several. Keeping the sum,
        # rather than c itself, means that a rough divisor cannot move the fixed point.
        examples = float(total["size"]) * max(1.0, float(state["rows"] / total["rows"]))
        summed = state["_control_sum"] + total["control"]
        controls = {"_control_sum": summed, "control": summed / examples}
        return super().apply(state, change, total) | controls
