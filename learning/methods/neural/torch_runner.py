"""Running a `Recipe`. Importing this imports PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ...training.trainer import LocalSteps, Update
from .examples import SiloExamples
from .recipe import LocalRound, Recipe
from .runner import Blueprint, Corrections, Runner, shuffled
from .torch_batches import DeviceBatches, Prepared
from .torch_network import Network, as_array, seeded
from .torch_round import TorchRound, as_scored

_WORTH_THREADS = 1 << 22  # multiplications in a batch's forward pass


@contextmanager
def _threads_for(network: Network, rows: int) -> Iterator[None]:
    """A small network's step is over sooner than a second thread can be woken for it."""
    work = rows * sum(parameter.numel() for parameter in network.module.parameters())
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if network.is_plain and work < _WORTH_THREADS else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class TorchRunner(Runner):
    def __init__(self, recipe: Recipe, plan: Blueprint) -> None:
        self.recipe, self.network = recipe, Network(recipe, plan)
        self.module = self.network.module

    def first(self, base_rates: Array | None) -> Arrays:
        if base_rates is not None:
            self.network.shift(base_rates)
        return self.network.arrays()

    def load(self, state: Arrays) -> None:
        self.network.load(state)
        self.module.eval()

    def array(self, values: Any) -> Array:
        return as_array(values)

    def followed(self, before: Arrays, after: Arrays) -> Arrays:
        return self.network.followed(before, after)

    def _frozen_versions(self) -> list[int]:
        """PyTorch counts the changes to each tensor."""
        return [p._version for n, p in self.module.named_parameters() if n in self.network.frozen]

    def train(
        self, state: Arrays, round: LocalRound, steps: LocalSteps, more: Corrections
    ) -> Update:
        recipe, network, size = self.recipe, self.network, len(round.examples)
        rows = size if steps.batch_size == "all" else min(steps.batch_size, size)
        with seeded(int(round.rng.integers(2**63)), network.device), _threads_for(network, rows):
            network.load(state)
            network.norms.anchor()
            dataset: Any = Prepared(cast(SiloExamples, round.examples), recipe, True)
            dataset = recipe.dataset(dataset) if size else dataset
            batches = DeviceBatches(dataset, list(shuffled(steps, len(dataset))), recipe, network)
            own, frozen = TorchRound(round, batches, more), self._frozen_versions()
            if batches:
                recipe.train(self.module.train(), own)
                self.module.zero_grad()
                if more.pull and not own.steps:
                    raise CosiloError(
                        "FedProx has no effect on a loop that does not call `round.step`. Call "
                        "that, or choose another strategy."
                    )
            if frozen != self._frozen_versions():
                raise CosiloError(
                    "The recipe changed a frozen weight, which no other silo would see. Leave it "
                    "trainable when the network is built."
                )
            change = network.flat() - state["weights"]
            return Update(change, size, own.steps, network.buffers(state), network.kept())

    def each_batch(
        self, model: Arrays, examples: SiloExamples, size: int, read: Callable[[Any, Any], None]
    ) -> None:
        dataset, rows = Prepared(examples, self.recipe, False), list(examples.in_order(size))
        with seeded(0, self.network.device), torch.no_grad():
            self.load(model)
            for *inputs, targets in DeviceBatches(dataset, rows, self.recipe, self.network):
                read(as_scored(self.module(*inputs), self.recipe), targets)
