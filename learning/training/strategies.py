"""What silos and the coordinator do in a round of federated averaging."""

from ...core.errors import CosiloError
from .fedavg import FedAvg
from .fedavgm import FedAvgM
from .fedopt import FedAdam, FedYogi
from .fedprox import FedProx
from .learner import Learner
from .scaffold import Scaffold

STRATEGIES: dict[str, type[FedAvg]] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
}


def strategy_for(learner: Learner) -> FedAvg:
    if learner.strategy not in STRATEGIES:
        raise CosiloError(
            f"Kind {learner.options.kind!r} cannot be trained by {learner.strategy!r}. "
            f"Set strategy to one of: {', '.join(STRATEGIES)}."
        )
    return STRATEGIES[learner.strategy](learner)
