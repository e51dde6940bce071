"""A package's PyTorch module, as the arrays of a state. Importing this imports PyTorch.

weights       the trainable parameters, end to end: all that a strategy's optimiser sees
buffer.NAME   numeric buffers, which are averaged; BatchNorm's then follow the weights
fixed.NAME    frozen parameters and masks, which keep the coordinator's first values
layout        a digest of the names, shapes and types, which all parties must share
"""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ....core.arrays import Array, Arrays, under
from ....core.errors import CosiloError
from .batch_norm import SharedNorms
from .neural import CHUNK

# PyTorch has one generator a process, and the silos of a rehearsal may be threads of one.
_GENERATOR = threading.Lock()


@contextmanager
def _seeded(seed: int, device: Any) -> Iterator[None]:
    gpus = [torch.cuda.current_device()] if device.type == "cuda" else []
    with _GENERATOR, torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


def _array(tensor: Any) -> Array:
    if tensor.dtype == torch.bfloat16:  # which NumPy lacks
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True).copy())


class Network:
    def __init__(self, build: Callable[[], Any], inputs: int, outputs: int, seed: int) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.outputs, self.probe = outputs, np.outer([0, 1], np.ones(inputs))
        with _seeded(seed, self.device):
            module = build()
            if not isinstance(module, torch.nn.Module):
                raise CosiloError("The package's function must return a torch.nn.Module.")
            self.module = module.to(self.device).eval()
            self.dtype = next((p.dtype for p in module.parameters()), torch.float32)
            with torch.no_grad():  # gives lazy layers their shapes
                shape = tuple(module(self._tensor(self.probe)).shape)
        if shape != (2, outputs) and (shape, outputs) != ((2,), 1):
            raise CosiloError(
                f"The network turns 2 rows into shape {shape}; make that (2, {outputs})."
            )
        self.trainable = [p for p in module.parameters() if p.requires_grad]
        if not self.trainable:
            raise CosiloError("The network has no trainable parameter; unfreeze one.")
        self.sizes = [parameter.numel() for parameter in self.trainable]
        self.norms = SharedNorms(self.module, lambda rows: module(self._tensor(rows)), inputs)

    def _tensor(self, array: Array) -> Any:
        return torch.tensor(array, dtype=self.dtype, device=self.device)

    def _named(self) -> dict[str, Any]:
        """Asked for anew each time, since a module may replace its buffers."""
        return dict(self.module.named_parameters()) | dict(self.module.named_buffers())

    def _layout(self) -> Array:
        parts = [(n, tuple(t.shape), t.dtype, t.requires_grad) for n, t in self._named().items()]
        return np.frombuffer(hashlib.sha256(repr(parts).encode()).digest(), np.uint8)

    def _flat(self, tensors: Any) -> Array:
        kind = torch.float64 if self.dtype == torch.float64 else torch.float32
        return np.asarray(torch.cat([t.reshape(-1).to(kind) for t in tensors]).numpy(force=True))

    def shift(self, by: Array) -> None:
        """Add to every output, if the network has a bias that does just that."""
        before = self.forward(self.probe)
        for bias in (p for p in self.trainable[::-1] if p.shape == (self.outputs,)):
            built = bias.detach().clone()
            with torch.no_grad():
                bias += self._tensor(by)
                if np.allclose(self.forward(self.probe) - before, by, rtol=0.01, atol=0.01):
                    return
                bias.copy_(built)

    def arrays(self) -> Arrays:
        """Of a network that has not been trained."""
        with _seeded(0, self.device):
            self.norms.begin()
        arrays = {"weights": self._flat(self.trainable), "layout": self._layout()}
        for name, parameter in self.module.named_parameters():
            if not parameter.requires_grad:
                arrays[f"fixed.{name}"] = _array(parameter)
        for name, buffer in self.module.named_buffers():
            is_mask = buffer.dtype == torch.bool or not buffer.isfinite().all()
            arrays[f"{'fixed' if is_mask else 'buffer'}.{name}"] = _array(buffer)
        return arrays

    def load(self, state: Arrays) -> None:
        self.norms.keep_to(under("buffer", state))
        if not np.array_equal(state["layout"], self._layout()):
            raise CosiloError(
                "The installed package builds another network than the one in this model. Install "
                "the same version of it everywhere, and remove warm_start if it has changed."
            )
        self._set(state["weights"])
        tensors = self._named()
        with torch.no_grad():
            for name, array in (under("fixed", state) | under("buffer", state)).items():
                tensors[name].copy_(torch.tensor(array))

    def _set(self, weights: Array) -> None:
        parts = torch.tensor(weights, device=self.device).split(self.sizes)
        with torch.no_grad():
            for parameter, part in zip(self.trainable, parts, strict=True):
                parameter.copy_(part.view_as(parameter))

    def buffers(self, state: Arrays) -> Arrays:
        """In wide types, so that the mean of a buffer that no silo changed is that buffer."""
        tensors = self._named()
        return {
            name: _array(tensors[name]).astype(np.float64 if old.dtype.kind == "f" else np.int64)
            for name, old in under("buffer", state).items()
        }

    def anchor(self) -> None:
        """Before any `gradient`, while it has the shared weights."""
        with _seeded(0, self.device):
            self.norms.anchor()

    def followed(self, state: Arrays) -> Arrays:
        """The next state's buffers, carried from this network's weights to that state's."""
        self.anchor()
        self.load(state)
        with _seeded(0, self.device):
            self.norms.follow()
        tensors = self._named()
        return {f"buffer.{name}": _array(tensors[name]) for name in under("buffer", state)}

    def forward(self, inputs: Array) -> Array:
        outputs = np.empty((len(inputs), self.outputs))
        self.module.eval()
        with _seeded(0, self.device), torch.no_grad():
            for start in range(0, len(inputs), CHUNK):
                found = self.module(self._tensor(inputs[start : start + CHUNK]))
                outputs[start : start + CHUNK] = _array(found).reshape(-1, self.outputs)
        return outputs

    def gradient(
        self, weights: Array, inputs: Array, errors: Callable[[Array], Array], seed: int
    ) -> Array:
        """Of a loss whose gradient in the network's outputs is `errors` of them."""
        self._set(weights)
        with _seeded(seed, self.device), self.norms.training():
            outputs = self.module(self._tensor(inputs)).reshape(len(inputs), self.outputs)
            slopes = torch.as_tensor(errors(_array(outputs))).to(outputs)
            parts = torch.autograd.grad(outputs, self.trainable, slopes, materialize_grads=True)
        return self._flat(parts)
