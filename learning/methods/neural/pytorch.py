"""`torch`: the smallest recipe, a package's function that builds a network for plain features."""

from typing import Any

from pydantic import Field

from ....core.errors import CosiloError
from ...method.packages import PackageOptions, PackageSettings
from ...training.supervised import TargetOptions
from .neural import LONGEST_GRADIENT, Neural
from .recipe import BaseRecipe, Recipe
from .recipe_learner import RecipeLearner


class TorchOptions(PackageOptions, TargetOptions):
    package: str = Field(
        description="`module:function`. The function takes the numbers of inputs and outputs, and "
        "returns a `torch.nn.Module`.",
        examples=["risknet:build"],
    )
    settings: PackageSettings = Field(
        {}, description="Further arguments of that function, by name."
    )


class _Function(Recipe):
    """The recipe of a bare function, whose network is trained as an `mlp` is."""

    longest_gradient, precision = LONGEST_GRADIENT, "float32"

    def __init__(self, options: TorchOptions) -> None:
        self.options = options
        vars(self).update(vars(Neural.defaults))

    def network(self, inputs: int, outputs: int) -> Any:
        function = self.options.load()
        if isinstance(function, type) and issubclass(function, BaseRecipe):
            raise CosiloError(f'{self.options.package} is a recipe. Set kind = "recipe".')
        return function(inputs, outputs, **self.options.arguments())

    def optimiser(self, network: Any, learning_rate: float) -> Any:
        from torch.optim import SGD

        return SGD([p for p in network.parameters() if p.requires_grad], learning_rate)

    def schedule(self, progress: float) -> float:
        return 1.0


class Torch(RecipeLearner[TorchOptions]):
    def make_recipe(self) -> Recipe:
        return _Function(self.options)
