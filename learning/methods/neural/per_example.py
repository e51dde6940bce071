"""Gradients and outputs of one example at a time, for `[privacy]`. Importing this imports PyTorch.

The network sees each example as a batch of its own, so none can change another's part. One on which
the recipe fails is counted, and raises nothing: no refusal may depend on a row.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.func import functional_call, grad, vmap

from ....core.arrays import Array, Arrays, under
from .examples import SiloExamples
from .recipe import Example
from .torch_batches import Prepared, on_device
from .torch_network import as_array, seeded
from .torch_round import as_scored
from .torch_runner import TorchRunner

_VALUES = 1 << 23  # of the gradients that are held at once
_MOST_EXAMPLES = 128


class PerExample:
    """Runs a recipe's network on each of a silo's examples apart."""

    def __init__(self, runner: TorchRunner, state: Arrays, examples: SiloExamples) -> None:
        self.runner, self.recipe, self.network = runner, runner.recipe, runner.network
        self.state, self.examples = state, examples

    def _chunks(self, rows: Sequence[int], training: bool) -> Iterator[dict[int, Example]]:
        """A few rows at a time, each as a batch of one. A row that fails is left out."""
        prepared = Prepared(self.examples, self.recipe, training)
        size = min(max(_VALUES // self.state["weights"].size, 1), _MOST_EXAMPLES)
        for start in range(0, len(rows), size):
            chunk = {}
            for row in rows[start : start + size]:
                with suppress(Exception):
                    chunk[row] = on_device(self.recipe.collate([prepared[row]]), self.network)
            yield chunk

    def _outputs(self, weights: dict[str, Any], inputs: Sequence[Any]) -> Any:
        """Runs the network on copies of its buffers, so that no example can reach the next."""
        named = self.network.named()
        buffers = {name: named[name].clone() for name in under("buffer", self.state)}
        outputs = functional_call(self.runner.module, weights | buffers, tuple(inputs))
        return as_scored(outputs, self.recipe)

    def _loss(self, weights: dict[str, Any], *batch: Any) -> Any:
        return self.recipe.loss(self._outputs(weights, batch[:-1]), batch[-1]).mean()

    def _each(
        self, together: Callable[..., Any], alone: Callable[..., Any], chunk: dict[int, Example]
    ) -> Iterator[tuple[list[int], list[Any]]]:
        """Rows, and tensors that have a line for each. `vmap` cannot take text or every layer."""
        try:
            stacked = [torch.stack(parts) for parts in zip(*chunk.values(), strict=True)]
            found = [([*chunk], list(vmap(together, randomness="different")(*stacked)))]
        except Exception:
            found = []
            for row, batch in chunk.items():
                with suppress(Exception):
                    found.append(([row], [part[None] for part in alone(*batch)]))
        return iter(found)

    def clipped_sum(self, rows: Sequence[int], shares: Array, clip: float) -> tuple[Array, float]:
        """The rows' gradients over `clip`, each shortened to a norm of at most 1 and weighted by
        its share; and the shares of the rows that gave none."""
        shared, failed = self.network.shared, set(rows)

        def together(*batch: Any) -> Any:
            return [*grad(self._loss)({n: p.detach() for n, p in shared.items()}, *batch).values()]

        def alone(*batch: Any) -> Any:
            loss = self._loss(shared, *batch)
            return torch.autograd.grad(loss, [*shared.values()], materialize_grads=True)

        with seeded(secrets.randbits(63), self.network.device):
            self.runner.load(self.state)
            self.runner.module.train()
            total = [p.new_zeros(p.numel(), dtype=torch.float64) for p in shared.values()]
            for chunk in self._chunks(rows, training=True):
                for own, parts in self._each(together, alone, chunk):
                    parts = [part.detach().reshape(len(own), -1).float() for part in parts]
                    norms = torch.stack([_norms(part) for part in parts]).norm(dim=0)
                    if not (sound := norms.isfinite()).all():
                        parts, norms = [part[sound] for part in parts], norms[sound]
                        own = np.array(own)[as_array(sound)].tolist()
                    factors = torch.tensor(shares[own]).to(norms) / norms.clamp(min=clip)
                    for whole, part in zip(total, parts, strict=True):
                        whole += factors.float() @ part
                    failed -= {*own}
        return as_array(torch.cat(total)), float(shares[sorted(failed)].sum())

    def values(self, read: Callable[[Any, Any], Any], width: int) -> Array:
        """The `width` numbers that `read` makes of each example's outputs and target, or NaN."""
        found = np.full((len(self.examples), width), np.nan)

        def of(*batch: Any) -> Any:
            return [read(self._outputs({}, batch[:-1]), batch[-1]).reshape(width)]

        with seeded(secrets.randbits(63), self.network.device), torch.no_grad():
            self.runner.load(self.state)
            for chunk in self._chunks(range(len(found)), training=False):
                for own, (values,) in self._each(of, of, chunk):
                    found[own] = as_array(values)
        return found


def _norms(rows: Any) -> Any:
    """Each row's norm, taken in pieces, since a long sum of 32-bit floats could fall short."""
    pieces = [torch.linalg.vector_norm(piece, dim=1) for piece in rows.split(1 << 13, dim=1)]
    return torch.stack(pieces).double().norm(dim=0)
