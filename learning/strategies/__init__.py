"""What silos and the coordinator do in a round of federated averaging."""

from ...privacy.errors import CosiloError
from ..learner import Learner
from .fedavg import FedAvg

STRATEGIES: dict[str, type[FedAvg]] = {"fedavg": FedAvg}


def strategy_for(learner: Learner) -> FedAvg:
    name = learner.training.strategy or learner.defaults.strategy
    if name not in STRATEGIES:
        raise CosiloError(
            f"Kind {learner.analysis.model.kind!r} cannot be trained by {name!r}. "
            f"Set strategy to one of: {', '.join(STRATEGIES)}."
        )
    return STRATEGIES[name](learner)
