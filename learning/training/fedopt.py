"""FedAdam and FedYogi: Reddi et al., "Adaptive Federated Optimization" (ICLR 2021), algorithm 2.

The coordinator steps along m / (sqrt(v) + tau), where m follows the change and v its square.
"""

import numpy as np

from ...core.arrays import Array, Arrays
from .fedavg import FedAvg

BETA2 = 0.99
TAU = 1e-3


class FedAdam(FedAvg):
    default_server_learning_rate = 0.03

    def second_moment(self, old: Array, square: Array) -> Array:
        return BETA2 * old + (1 - BETA2) * square

    def apply(self, state: Arrays, change: Array, total: Arrays) -> Arrays:
        beta1 = self.training.momentum
        first = beta1 * state.get("_first_moment", 0) + (1 - beta1) * change
        old = state["_second_moment"] if "_second_moment" in state else np.full_like(change, TAU**2)
        second = self.second_moment(old, change * change)
        weights = state["weights"] + self.server_learning_rate * first / (np.sqrt(second) + TAU)
        return {"weights": weights, "_first_moment": first, "_second_moment": second}


class FedYogi(FedAdam):
    def second_moment(self, old: Array, square: Array) -> Array:
        return np.asarray(old - (1 - BETA2) * square * np.sign(old - square))
