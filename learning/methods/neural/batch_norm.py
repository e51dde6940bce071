"""BatchNorm by statistics that all silos share. Importing this imports PyTorch.

A batch's own statistics remove what sets one silo's rows apart, which may be the very outcome, and
the model then predicts with other statistics than it learnt with: Hsieh et al., "The Non-IID Data
Quagmire of Decentralized Machine Learning" (ICML 2020). Pooled ones would lag a round behind the
weights, which undoes a deep network's training.

So the statistics follow those of a public batch of made-up rows, gradient included: the reference
batch of Salimans et al., "Improved Techniques for Training GANs" (2016), section 3.5. Its rows are
standard normal, so they have the pooled mean and spread of the standardised features.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from ....core.arrays import Array

_REFERENCE_ROWS = 64
_FLOOR = 0.01  # of the running variance, for a channel that the reference rows do not move

Change = Callable[[Any, Any], Any]  # of a layer's input, whose channels are on the last axis


class SharedNorms:
    """A module's BatchNorm `layers`, less any that it keeps frozen. `forward` runs the module.

    Layers that keep no running statistics are given some.
    """

    def __init__(
        self, module: Any, forward: Callable[[Array], Any], inputs: int, layers: dict[str, Any]
    ) -> None:
        module.train()
        self.layers = {name: layer for name, layer in layers.items() if layer.training}
        self._module, self._forward, self._inputs = module, forward, inputs
        self._given = [name for name, layer in self.layers.items() if layer.running_mean is None]
        for layer in map(self.layers.__getitem__, self._given):
            layer.running_mean = next(module.parameters()).new_zeros(layer.num_features)
            layer.running_var = torch.ones_like(layer.running_mean)
        # By layer, the reference rows' mean and spread: under the shared weights, and now.
        self._anchored: dict[Any, tuple[Any, Any]] = {}
        self._present: dict[Any, tuple[Any, Any]] = {}

    def keep_to(self, buffers: Collection[str]) -> None:
        """A stored model that has no statistics for a layer predicts without them."""
        for name in self.layers.keys() & self._given:
            if f"{name}.running_mean" not in buffers:
                layer = self.layers.pop(name)
                layer.running_mean = layer.running_var = None

    @contextmanager
    def _changing(self, change: Change) -> Iterator[None]:
        def hook(layer: Any, inputs: tuple[Any, ...]) -> Any:
            return change(layer, inputs[0].movedim(1, -1)).movedim(-1, 1)

        with ExitStack() as hooks:
            for layer in self.layers.values():
                hooks.enter_context(layer.eval().register_forward_pre_hook(hook))
            yield

    def _refer(self, change: Change) -> None:
        """Run the reference rows, and keep each layer's `_present` statistics of them."""

        def measured(layer: Any, x: Any) -> Any:
            if layer not in self._present:
                variance, mean = torch.var_mean(x.flatten(0, -2), dim=0, correction=0)
                floor = _FLOOR * layer.running_var + layer.eps
                self._present[layer] = mean, (variance + floor).sqrt()
            return change(layer, x)

        self._present = {}
        if self.layers:
            half = np.random.default_rng(0).standard_normal((_REFERENCE_ROWS // 2, self._inputs))
            self._module.eval()
            # cuDNN's recurrent layers have no gradient outside training mode.
            with self._changing(measured), torch.backends.cudnn.flags(enabled=False):
                self._forward(np.vstack([half, -half]))

    def _as_anchored(self, layer: Any, x: Any) -> Any:
        """The input, less the shift and stretch that the weights have since given the reference."""
        if layer not in self._anchored or layer not in self._present:
            return x
        (mean, spread), (then_mean, then_spread) = self._present[layer], self._anchored[layer]
        return (x - mean) * (then_spread / spread) + then_mean

    def begin(self) -> None:
        """Give untrained layers the statistics of the reference rows."""

        def adopt(layer: Any, x: Any) -> Any:
            if not layer.running_mean.any() and (layer.running_var == 1).all():
                mean, spread = self._present[layer]
                layer.running_mean.copy_(mean)
                layer.running_var.copy_(spread**2)
            return x

        with torch.no_grad():
            self._refer(adopt)

    def anchor(self) -> None:
        """The running statistics are those of the weights that the module has now."""
        with torch.no_grad():
            self._refer(lambda layer, x: x)
        self._anchored = self._present

    @contextmanager
    def training(self) -> Iterator[None]:
        """Normalises by the shared statistics during one step. `anchor` must come first."""
        self._refer(self._as_anchored)
        self._module.train()
        with self._changing(self._as_anchored):
            yield

    def follow(self) -> None:
        """Carry the statistics from the anchor's weights to those that the module has now."""
        with torch.no_grad():
            self._refer(self._as_anchored)
            for layer, (mean, spread) in self._present.items():
                then_mean, then_spread = self._anchored.get(layer, (mean, spread))
                stretch = spread / then_spread
                layer.running_mean.copy_((layer.running_mean - then_mean) * stretch + mean)
                layer.running_var.mul_(stretch**2)
