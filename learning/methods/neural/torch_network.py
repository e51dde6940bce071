"""A recipe's PyTorch module, as the arrays of a state. Importing this imports PyTorch.

weights          the shared parameters, end to end: all that a strategy's optimiser sees
buffer.NAME      shared buffers, which are averaged; BatchNorm's may then follow the weights
frozen           a digest of the frozen parameters and buffers, which each party builds itself
local.kept.NAME  those that stay in a silo
layout           a digest of the names, shapes and types, which all parties must share
fixed.NAME       frozen values, which only the models of older releases hold
"""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ....core.arrays import Array, Arrays, nested, under
from ....core.errors import CosiloError
from .batch_norm import SharedNorms
from .recipe import Recipe
from .runner import KEPT, Blueprint, check_layout, check_outputs, layout_of, matching

# The generators are the whole process's, and the silos of a rehearsal may be threads of one.
_GENERATORS = threading.RLock()


@contextmanager
def seeded(seed: int, device: Any) -> Iterator[None]:
    """Augmentation may draw on any of PyTorch's, NumPy's and Python's generators."""
    gpus = [torch.cuda.current_device()] if device.type == "cuda" else []
    with _GENERATORS, torch.random.fork_rng(gpus, device_type="cuda"):
        numpys, pythons = np.random.get_state(), random.getstate()
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        np.random.seed(divmod(seed % 2**64, 2**32))
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpys)
            random.setstate(pythons)


def as_array(tensor: Any) -> Array:
    if not torch.is_tensor(tensor):
        return np.asarray(tensor)
    if tensor.dtype == torch.bfloat16:  # which NumPy lacks
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True).copy())


def _stay_evaluating(layer: Any, inputs: Any) -> None:
    layer.eval()


def _is_fixed(module: Any, name: str, buffer: Any) -> bool:
    """Whether a buffer is a mask, or lies in a part that has only frozen parameters."""
    if buffer.dtype == torch.bool or not buffer.isfinite().all():
        return True
    while name := name.rpartition(".")[0]:
        if parameters := list(module.get_submodule(name).parameters()):
            return not any(parameter.requires_grad for parameter in parameters)
    return False


class Network:
    """A recipe's module on its device, and the conversion between its tensors and a state."""

    def __init__(self, recipe: Recipe, plan: Blueprint) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.outputs, self.probe = plan.outputs, np.outer([0, 1], np.ones(plan.inputs))
        self.is_untouched = not recipe.defines("prepare", "dataset", "collate")
        # Whether its inputs are plain vectors of features, so that rows can be made up for it.
        self.is_plain = plan.tabular and self.is_untouched
        self._has_logits = recipe.task != "custom"
        with seeded(plan.seed, self.device):
            module = recipe.network(plan.inputs, plan.outputs)
            if not isinstance(module, torch.nn.Module):
                raise CosiloError("The package's network must be a torch.nn.Module.")
            self.module = module.to(self.device).eval()
            self.dtype = next((p.dtype for p in module.parameters()), torch.float32)
            if self.is_plain:
                with torch.no_grad():  # gives lazy layers their shapes
                    probed = self._run(self.probe)
                if self._has_logits:
                    check_outputs(probed.shape, 2, plan.outputs)
        if any(map(torch.nn.parameter.is_lazy, self.named().values())):
            raise CosiloError("The network has a lazy layer. Give each layer its sizes.")
        self._sort(recipe)
        norms = self._own_norms(plan.private)
        shares = self.is_plain and not recipe.defines("train")
        self.norms = SharedNorms(module, self._run, plan.inputs, norms if shares else {})

    def _sort(self, recipe: Recipe) -> None:
        """Sorts the tensors into those that are shared, frozen and kept."""
        module, named = self.module, self.named()
        self.frozen = matching(recipe.frozen, named, "frozen")
        for name, parameter in module.named_parameters():
            if name in self.frozen or not parameter.requires_grad:
                self.frozen.add(name)
                parameter.requires_grad_(False)
        kept = matching(recipe.kept, named, "kept") - self.frozen
        buffers = ((n, buffer) for n, buffer in module.named_buffers() if n not in kept)
        self.frozen |= {name for name, buffer in buffers if _is_fixed(module, name, buffer)}
        self._first_kept = {name: as_array(named[name]) for name in sorted(kept)}
        self.shared = {n: p for n, p in module.named_parameters() if n not in self.frozen | kept}
        if not self.shared:
            raise CosiloError("The network has no trainable parameter to share; unfreeze one.")
        digest = hashlib.sha256()
        for name in sorted(self.frozen):
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(as_array(named[name])).data)
        self._digest = np.frombuffer(digest.digest(), np.uint8)

    def _own_norms(self, private: bool) -> dict[str, Any]:
        """The BatchNorm layers whose statistics are shared. Frozen ones are held as they are, and
        under [privacy] all, since a batch's statistics mix its patients."""
        found = {}
        for name, layer in self.module.named_modules():
            if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                mean = f"{name}.running_mean"
                if private or mean in self.frozen:
                    layer.register_forward_pre_hook(_stay_evaluating)
                if mean not in self.frozen and mean not in self._first_kept:
                    found[name] = layer
        return found

    def _run(self, rows: Array) -> Any:
        return self.module(torch.tensor(rows, dtype=self.dtype, device=self.device))

    def named(self) -> dict[str, Any]:
        """All tensors by name, found anew each time, since a module may replace its buffers."""
        return dict(self.module.named_parameters()) | dict(self.module.named_buffers())

    def _layout(self) -> Array:
        return layout_of(
            [(n, tuple(t.shape), t.dtype, t.requires_grad) for n, t in self.named().items()]
        )

    def flat(self) -> Array:
        kind = torch.float64 if self.dtype == torch.float64 else torch.float32
        parts = [parameter.detach().reshape(-1).to(kind) for parameter in self.shared.values()]
        return np.asarray(torch.cat(parts).numpy(force=True))

    def parts(self, flat: Array) -> list[Any]:
        """A tensor on the device for each shared parameter."""
        shared = self.shared.values()
        parts = torch.tensor(flat, device=self.device).split([p.numel() for p in shared])
        return [part.view(p.shape).to(p.dtype) for part, p in zip(parts, shared, strict=True)]

    def shift(self, by: Array) -> None:
        """Add to every output, if the network has a bias that does just that."""
        *_, last = parameters = list(self.shared.values())
        with seeded(0, self.device), torch.no_grad():
            if not self.is_plain:  # nothing can be tried, but a last bias is almost surely that
                if last.shape == by.shape and [*self.shared][-1].endswith("bias"):
                    last += torch.tensor(by).to(last)
                return
            self.module.eval()
            before = as_array(self._run(self.probe))
            for bias in (p for p in parameters[::-1] if p.shape == (self.outputs,)):
                built = bias.detach().clone()
                bias += torch.tensor(by).to(bias)
                if np.allclose(as_array(self._run(self.probe)) - before, by, rtol=0.01, atol=0.01):
                    return
                bias.copy_(built)

    def arrays(self) -> Arrays:
        """The arrays of the first model, for a network that has not been trained."""
        with seeded(0, self.device):
            self.norms.begin()
        arrays = {"weights": self.flat(), "layout": self._layout(), "frozen": self._digest}
        for name, buffer in self.module.named_buffers():
            if name not in self.frozen and name not in self._first_kept:
                arrays[f"buffer.{name}"] = as_array(buffer)
        return arrays

    def load(self, state: Arrays) -> None:
        self.norms.keep_to(under("buffer", state))
        check_layout(state, self._layout())
        if not np.array_equal(state.get("frozen", self._digest), self._digest):
            raise CosiloError(
                "The frozen weights here are not the ones that this model is pinned to. Every "
                "party needs the same base or file of weights; copy the coordinator's."
            )
        tensors, own = self.named(), self._first_kept | under(KEPT, state)
        with torch.no_grad():
            for tensor, part in zip(
                self.shared.values(), self.parts(state["weights"]), strict=True
            ):
                tensor.copy_(part)
            for name, array in (under("fixed", state) | under("buffer", state) | own).items():
                tensors[name].copy_(torch.tensor(array))

    def kept(self) -> Arrays:
        tensors = self.named()
        return nested("kept", {name: as_array(tensors[name]) for name in self._first_kept})

    def buffers(self, state: Arrays) -> Arrays:
        """The shared buffers, in wide types, so that the mean of an unchanged one is exact."""
        tensors = self.named()
        return {
            name: as_array(tensors[name]).astype(np.float64 if old.dtype.kind == "f" else np.int64)
            for name, old in under("buffer", state).items()
        }

    def followed(self, before: Arrays, after: Arrays) -> Arrays:
        """The next state's buffers, carried from the last one's weights to its own."""
        if not self.norms.layers:
            return {}
        with seeded(0, self.device):
            self.load(before)
            self.norms.anchor()
            self.load(after)
            self.norms.follow()
            tensors = self.named()
            return {f"buffer.{name}": as_array(tensors[name]) for name in under("buffer", after)}
