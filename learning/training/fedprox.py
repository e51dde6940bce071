"""FedProx: Li et al., "Federated Optimization in Heterogeneous Networks" (MLSys 2020).

Each silo adds mu/2 |w_i - w|^2 to its loss, which keeps it near the shared weights w.
"""

from ...core.arrays import Array, Arrays
from .fedavg import FedAvg


class FedProx(FedAvg):
    def correct(self, state: Arrays, local: Arrays, gradient: Array, weights: Array) -> None:
        gradient += self.training.mu * (weights - state["weights"])
