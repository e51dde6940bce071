"""A model that is trained in rounds, on one flat vector of weights."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from ..method import Arrays, Own, Predictor, Rows
from ..method.study import Training
from .trainer import Trainer

_ONLY_FOR = {"mu": ["fedprox"], "momentum": ["fedavgm", "fedadam", "fedyogi"]}


@dataclass(frozen=True)
class Defaults:
    """A kind's choice for the `[training]` keys that a study leaves out."""

    strategy: str = "fedavg"
    rounds: int = 20
    local_epochs: int = 1
    batch_size: int | Literal["all"] = "all"
    learning_rate: float = 0.1
    server_learning_rate: float | None = None  # None leaves it to the strategy


class Learner(Predictor[Own]):
    """A kind that a strategy trains. Its `state` holds the model, and `rows`, the pooled count."""

    defaults = Defaults()
    why_unused = "has no use in this strategy. Remove it, or choose a strategy that reads it."

    @property
    def strategy(self) -> str:
        return self.training.strategy or self.defaults.strategy

    @property
    def planned_rounds(self) -> int:
        return self.training.rounds or self.defaults.rounds

    def settings(self) -> Collection[str]:
        unused = {key for key, strategies in _ONLY_FOR.items() if self.strategy not in strategies}
        return Training.model_fields.keys() - unused

    def initial(self, state: Arrays) -> Arrays:
        """At the coordinator: the first `weights` and any buffers, if the rounds are given none."""
        return {}

    @abstractmethod
    def trainer(self, state: Arrays, rows: Rows) -> Trainer: ...

    def carried(self, before: Arrays, after: Arrays) -> Arrays:
        """At the coordinator, after a step: any buffers that must follow the new weights."""
        return {}

    def learning_rate(self, state: Arrays) -> float:
        return self.training.learning_rate or self.defaults.learning_rate

    def training_score(self, model: Arrays, rows: Rows) -> Arrays:
        """Each round's `score` on the training rows. A costly model may use fewer rows."""
        return self.score(model, rows.train)
