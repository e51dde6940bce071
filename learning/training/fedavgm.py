"""FedAvgM: Hsu et al., "Measuring the Effects of Non-Identical Data Distribution for Federated
Visual Classification" (2019).

The coordinator steps along v = momentum v + change.
"""

from ...core.arrays import Array, Arrays
from .fedavg import FedAvg


class FedAvgM(FedAvg):
    def apply(self, state: Arrays, change: Array, total: Arrays) -> Arrays:
        velocity = self.training.momentum * state.get("_velocity", 0) + change
        weights = state["weights"] + self.server_learning_rate * velocity
        return {"weights": weights, "_velocity": velocity}
