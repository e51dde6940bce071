"""What a package defines to train in its own way. docs/recipes.md describes it for its authors.

PyTorch is imported only by the methods that use it, so that `ArrayRecipe` needs none.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ....core.arrays import Arrays

Example = tuple[Any, ...]  # each image and text, then any other features as one vector; the target
# Of a batch's outputs and targets: a value for each example, or a numerator and a denominator.
Metric = Callable[[Any, Any], Any]


@dataclass
class LocalRound:
    """One silo's part in one round."""

    number: int  # from 0
    rounds: int
    learning_rate: float
    examples: Sequence[Example]
    batches: Iterable[Example]  # shuffled, for all of the round's `local_epochs`
    rng: np.random.Generator
    local: Arrays  # never leaves the silo, and is there again in the next round


class BaseRecipe:
    """A recipe takes the study's `settings` as arguments, and must keep nothing between rounds."""

    # Defaults for the study's [training].
    strategy: str = "fedavg"
    rounds: int = 20
    local_epochs: int = 1
    batch_size: int | Literal["all"] = 32
    learning_rate: float = 1e-3
    server_learning_rate: float | None = None

    kept: Sequence[str] = ()  # names or patterns of the weights that stay in each silo
    metrics: Mapping[str, Metric] = {}
    task = ""  # the study's, which cosilo sets

    def loss(self, outputs: Any, targets: Any) -> Any:
        """The loss of each example of a batch, or their mean."""
        raise NotImplementedError

    def predict(self, outputs: Any) -> Mapping[str, Any]:
        """In a custom task: the columns of `cosilo predict` for a batch."""
        return {"prediction": outputs}

    def defines(self, *methods: str) -> bool:
        """Whether it has its own version of any of these."""
        return any(getattr(self, name).__module__ != __name__ for name in methods)


class ArrayRecipe(BaseRecipe, ABC):
    """Training on named NumPy arrays, with any framework or none."""

    @abstractmethod
    def initial(self, inputs: int, outputs: int, rng: np.random.Generator) -> Arrays:
        """The first weights."""

    @abstractmethod
    def train(self, weights: Arrays, round: LocalRound) -> Arrays:
        """The weights after a silo's round. Those that it is given are its to change."""

    @abstractmethod
    def forward(self, weights: Arrays, *inputs: Any) -> Any:
        """The outputs for a batch."""


class Recipe(BaseRecipe, ABC):
    """Training a PyTorch network. Only `network` is needed."""

    frozen: Sequence[str] = ()  # as `kept`; parameters without `requires_grad` are frozen too
    adjusts_labels: bool = False  # for how this silo's classes differ from all silos'
    warmup: int = 0  # steps of each round over which the learning rate rises
    longest_gradient: float | None = None
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    workers: int | None = None  # processes that load batches; by default, some on a GPU only

    # Under [privacy]: the noisy steps of a round, and the default size of each.
    private_steps: int = 25
    private_learning_rate: float = 0.005

    @abstractmethod
    def network(self, inputs: int, outputs: int) -> Any:
        """A `torch.nn.Module`. `inputs` is the length of the vector of other features."""

    def prepare(self, example: Example, training: bool) -> Example:
        """Resize, normalise or augment one example."""
        return example

    def dataset(self, examples: Sequence[Example]) -> Sequence[Example]:
        """What to train on, such as patches of a silo's prepared examples."""
        return examples

    def collate(self, examples: list[Example]) -> Any:
        from torch.utils.data import default_collate

        return default_collate(examples)

    def loss(self, outputs: Any, targets: Any) -> Any:
        from torch.nn import functional

        if self.task == "multiclass":
            return functional.cross_entropy(outputs, targets, reduction="none")
        if self.task == "binary":
            targets = targets.to(outputs.dtype)
            return functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        return (outputs - targets).square() / 2

    def optimiser(self, network: Any, learning_rate: float) -> Any:
        from torch.optim import AdamW

        return AdamW(
            [p for p in network.parameters() if p.requires_grad], learning_rate, fused=True
        )

    def schedule(self, progress: float) -> float:
        """What multiplies the learning rate, as `progress` goes from 0 to 1 over the whole run."""
        return (1 + math.cos(math.pi * progress)) / 2

    def train(self, network: Any, round: Any) -> None:
        """One silo's round. docs/recipes.md lists all that `round` has."""
        optimiser = self.optimiser(network, round.learning_rate)
        for *inputs, targets in round.batches:
            with round.autocast():
                loss = round.loss(network(*inputs), targets)
            round.step(optimiser, loss)
