"""`torch`: a PyTorch network from a package that each silo's operator installs and allows."""

from functools import partial
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from ....core.arrays import under
from ....core.errors import CosiloError
from ...method import Array, Arrays, Rows
from ...method.packages import PackageOptions
from ...training.supervised import TargetOptions
from ...training.trainer import LocalSteps, Problem, Update, shortened
from .neural import LONGEST_GRADIENT, Neural

if TYPE_CHECKING:
    from .torch_network import Network


class TorchOptions(PackageOptions, TargetOptions):
    package: str = Field(
        description="`module:function`. The function takes the numbers of inputs and outputs, and "
        "returns a `torch.nn.Module`.",
        examples=["risknet:build"],
    )
    settings: dict[str, str | int | float | bool] = Field(
        {}, description="Further arguments of that function, by name."
    )


class Torch(Neural[TorchOptions]):
    requirements = ("torch",)

    def versions(self) -> dict[str, str]:
        names = packages_distributions().get(self.options.code(), [])
        return {name: version(name) for name in names}

    def network(self, state: Arrays) -> "Network":
        """A new network, with the state's arrays in it if there are any yet."""
        if find_spec("torch") is None:
            raise CosiloError("PyTorch is not installed. Install torch beside the model's package.")
        function, sizes = self.options.load(), (len(self.design.names), self.width(state))
        from .torch_network import Network

        build = partial(function, *sizes, **self.options.settings)
        try:
            network = Network(build, *sizes, self.training.seed)
        except CosiloError:
            raise
        except Exception as error:  # it has seen no row, so its text is safe to show
            raise CosiloError(
                f"{self.options.package} failed for {sizes[0]} inputs and {sizes[1]} outputs "
                f"({type(error).__name__}: {error}). Correct the function, or its settings."
            ) from None
        if "weights" in state:
            network.load(state)
        return network

    def initial(self, state: Arrays) -> Arrays:
        network = self.network(state)
        network.shift(self.base_rates(state))
        return network.arrays()

    def forward(self, model: Arrays, inputs: Array) -> Array:
        return self.network(model).forward(inputs)

    def carried(self, before: Arrays, after: Arrays) -> Arrays:
        return self.network(before).followed(after) if under("buffer", after) else {}

    def trainer(self, state: Arrays, rows: Rows) -> Problem:
        return _Fit(self, state, rows)


class _Fit(Problem):
    def __init__(self, method: Torch, state: Arrays, rows: Rows) -> None:
        self.errors, self.state, self.network = method.errors, state, method.network(state)
        self.inputs, self.labels = method.examples(state, rows)
        self.size = len(self.labels)
        self.network.anchor()
        (self.rng,) = rows.rng(method.training.seed).spawn(1)

    def gradient(self, weights: Array, batch: Array | slice) -> Array:
        labels, seed = self.labels[batch], int(self.rng.integers(2**63))

        def errors(outputs: Array) -> Array:
            return np.divide(self.errors(outputs, labels), len(labels))

        gradient = self.network.gradient(weights, self.inputs[batch], errors, seed)
        return shortened(gradient, LONGEST_GRADIENT)

    def train(self, weights: Array, steps: LocalSteps) -> Update:
        return super().train(weights, steps)._replace(buffers=self.network.buffers(self.state))
