"""`torch`: a PyTorch network from a package that each silo's operator installs and allows.

The study names a function, and holds no code. Nothing is imported until the network is needed,
which is after a silo's policy has been asked.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from pydantic import Field, field_validator

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ...method import study
from ...method.sums import Agreement, Rows
from ...training.learner import Defaults, Problem
from ...training.supervised import TargetOptions
from .neural import Neural, tamed

if TYPE_CHECKING:
    from .torch_network import Network

_EVERYWHERE = "at the coordinator, at every silo, and wherever the model predicts"


class TorchOptions(TargetOptions):
    package: str = Field(
        description="`module:function`. The function takes the numbers of inputs and outputs, and "
        "returns a `torch.nn.Module`."
    )
    settings: dict[str, str | int | float | bool] = Field(
        {}, description="Further arguments of that function, by name."
    )

    @field_validator("package")
    @classmethod
    def _names_a_public_function(cls, package: str) -> str:
        module, _, function = package.partition(":")
        names = [*module.split("."), function]
        if not all(name.isidentifier() and not name.startswith("_") for name in names):
            raise ValueError('write "module:function", with no name that starts with "_"')
        return package

    def code(self) -> str:
        return self.package.partition(":")[0].partition(".")[0]


class Torch(Neural):
    Options = TorchOptions
    requirements = ("torch",)
    defaults = Defaults("fedadam", rounds=50, batch_size=32, server_learning_rate=0.01)

    def __init__(self, analysis: study.AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        assert isinstance(analysis.model, TorchOptions)
        self.options = analysis.model

    def versions(self) -> dict[str, str]:
        names = packages_distributions().get(self.options.code(), [])
        return {name: version(name) for name in names}

    def _function(self) -> Callable[..., Any]:
        package, (module, name) = self.options.code(), self.options.package.split(":")
        if find_spec("torch") is None:
            raise CosiloError(f"PyTorch is not installed. Install torch {_EVERYWHERE}.")
        try:
            function = getattr(import_module(module), name, None)
        except ImportError as error:
            raise CosiloError(
                f"Package {package!r} cannot be imported ({error}). Install it {_EVERYWHERE}."
            ) from None
        # Allowing a package does not allow whatever it has imported from elsewhere.
        home = str(getattr(function, "__module__", None)).partition(".")[0]
        if not callable(function) or home != package:
            raise CosiloError(f"Module {module!r} defines no function {name!r}. Correct package.")
        return cast(Callable[..., Any], function)

    def network(self, state: Arrays) -> "Network":
        """A new network, with the state's arrays in it if there are any yet."""
        function, sizes = self._function(), (len(self.design.names), self.width(state))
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
        return self.network(state).arrays()

    def model(self, state: Arrays) -> Arrays:
        kept = ("buffer.", "fixed.", "layout")
        return super().model(state) | {n: a for n, a in state.items() if n.startswith(kept)}

    def forward(self, model: Arrays, inputs: Array) -> Array:
        return self.network(model).forward(inputs)

    def problem(self, state: Arrays, rows: Rows, local: Arrays) -> Problem:
        return _Fit(self, state, rows)


class _Fit(Problem):
    def __init__(self, method: Torch, state: Arrays, rows: Rows) -> None:
        self.errors, self.state, self.network = method.errors, state, method.network(state)
        self.inputs, self.labels = method.examples(state, rows)
        self.size = len(self.labels)
        (self.rng,) = rows.rng(method.training.seed, state["step"]).spawn(1)

    def gradient(self, weights: Array, batch: Array | slice) -> Array:
        labels, seed = self.labels[batch], int(self.rng.integers(2**63))

        def errors(outputs: Array) -> Array:
            return np.divide(self.errors(outputs, labels), len(labels))

        return tamed(self.network.gradient(weights, self.inputs[batch], errors, seed))

    def buffers(self) -> Arrays:
        return self.network.buffers(self.state)
