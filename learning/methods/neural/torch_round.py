"""A silo's round in PyTorch, with all that a training loop needs. Importing this imports it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from .recipe import LocalRound, Recipe
from .runner import Corrections
from .torch_batches import DeviceBatches
from .torch_network import Network


def _half_type(recipe: Recipe, network: Network) -> Any:
    """The type of mixed precision, if any."""
    if recipe.precision != "auto":
        return None if recipe.precision == "float32" else getattr(torch, recipe.precision)
    if network.device.type != "cuda" or network.dtype != torch.float32:
        return None
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def as_scored(outputs: Any, recipe: Recipe) -> Any:
    """The outputs in full precision, shaped as the targets are where each row has one."""
    if not torch.is_tensor(outputs):
        return outputs
    if outputs.dtype in (torch.float16, torch.bfloat16):
        outputs = outputs.float()
    return outputs.squeeze(1) if recipe.task != "custom" and outputs.shape[1:] == (1,) else outputs


class TorchRound(LocalRound):
    def __init__(self, round: LocalRound, batches: DeviceBatches, more: Corrections) -> None:
        super().__init__(**vars(round))
        self.examples, self.batches = batches.dataset, batches
        self._recipe, self._network = recipe, network = batches.recipe, batches.network
        self.device, self.steps, self._planned = network.device, 0, len(batches)
        self._half, self._pull = _half_type(recipe, network), more.pull
        scales = self._half == torch.float16  # whose small gradients would round to zero
        self._scaler = torch.amp.GradScaler(self.device.type, 2.0**10, enabled=scales)
        self._logits = None
        if more.logits is not None:
            self._logits = torch.tensor(more.logits, dtype=torch.float32, device=self.device)
        shared = network.shared.values()
        self._start = [parameter.detach().clone() for parameter in shared] if more.pull else []
        self._drift = [] if more.drift is None else network.parts(more.drift)

    @property
    def progress(self) -> float:
        """How far the whole run has come, from 0 to 1."""
        return (self.number + min(self.steps / self._planned, 1)) / self.rounds

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Sets mixed precision and shared BatchNorm, for a step's forward pass and loss."""
        norms = self._network.norms
        mixed = torch.autocast(self.device.type, self._half) if self._half else nullcontext()
        with norms.training() if norms.layers else nullcontext(), mixed:
            yield

    def loss(self, outputs: Any, targets: Any) -> Any:
        """The mean of the recipe's loss, after any adjustment of the logits."""
        outputs = as_scored(outputs, self._recipe)
        if self._logits is not None:
            outputs = outputs + self._logits
        return self._recipe.loss(outputs, targets).mean()

    def step(self, optimiser: Any, loss: Any) -> None:
        """Backpropagation, and a step with the recipe's schedule and the strategy's correction."""
        recipe, scaler = self._recipe, self._scaler
        factor = recipe.schedule(self.progress) * min(1, (self.steps + 1) / (recipe.warmup or 1))
        for group in optimiser.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        if recipe.longest_gradient:
            parameters = [p for group in optimiser.param_groups for p in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, recipe.longest_gradient)
        if self._start or self._drift:
            self._correct()
        scaler.step(optimiser)
        scaler.update()
        self.steps += 1

    def _correct(self) -> None:
        for i, parameter in enumerate(self._network.shared.values()):
            more = self._drift[i] if self._drift else parameter.detach() - self._start[i]
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            parameter.grad.add_(more, alpha=self._pull or 1)
