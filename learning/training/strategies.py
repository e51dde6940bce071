"""What silos and the coordinator do in a round of federated averaging."""

from ...core.errors import CosiloError
from ..method.study import Training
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
    name = learner.training.strategy or learner.defaults.strategy
    if name not in STRATEGIES:
        raise CosiloError(
            f"Kind {learner.analysis.model.kind!r} cannot be trained by {name!r}. "
            f"Set strategy to one of: {', '.join(STRATEGIES)}."
        )
    for key in ("mu", "momentum"):
        changed = getattr(learner.training, key) != Training.model_fields[key].default
        if changed and key not in STRATEGIES[name].keys:
            users = [other for other, strategy in STRATEGIES.items() if key in strategy.keys]
            raise CosiloError(
                f"Strategy {name!r} has no use for {key}. "
                f"Remove it, or set strategy to one of: {', '.join(users)}."
            )
    return STRATEGIES[name](learner)
