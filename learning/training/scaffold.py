"""SCAFFOLD: Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated
Learning" (ICML 2020), with option II and silos weighted by their size.

Each silo keeps c_i, its mean gradient when it last trained, and steps along g - c_i + c, where c
is the weighted mean of every silo's c_i, whether or not that silo is in the round.
"""

import numpy as np

from ..method import Array, Arrays, Rows
from .fedavg import FedAvg
from .trainer import Update


class Scaffold(FedAvg):
    reveals = f"{FedAvg.reveals}, and the weighted changes to their mean gradients"

    def begin(self, given: Arrays) -> Arrays:
        state = super().begin(given)
        zeros = np.zeros_like(state["weights"])
        return state | {"control": zeros, "_control_sum": zeros}

    def correct(self, state: Arrays, local: Arrays, gradient: Array, weights: Array) -> None:
        gradient += state["control"]
        if "control" in local:
            gradient -= local["control"]

    def extras(self, state: Arrays, rows: Rows, update: Update) -> Arrays:
        shift = np.zeros_like(update.change)
        if update.steps:
            rate = self.learner.learning_rate(state)
            shift = -update.change / (update.steps * rate) - state["control"]
            rows.local["control"] = rows.local.get("control", 0) + shift
        return {"control": update.size * shift, "rows": np.array(rows.train.height)}

    def apply(self, state: Arrays, change: Array, total: Arrays) -> Arrays:
        # The examples of all silos, absent ones too; a row may hold several. Keeping the sum,
        # rather than c itself, means that a rough divisor cannot move the fixed point.
        examples = float(total["size"]) * max(1.0, float(state["rows"] / total["rows"]))
        summed = state["_control_sum"] + total["control"]
        controls = {"_control_sum": summed, "control": summed / examples}
        return super().apply(state, change, total) | controls
