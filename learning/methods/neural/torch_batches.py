"""Examples as batches of tensors on the device. Importing this imports PyTorch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ....core.arrays import Array
from .examples import SiloExamples
from .recipe import Example, Recipe
from .torch_network import Network

_GPU_WORKERS = 4


def _tensors(parts: Example) -> Example:
    return tuple(part if isinstance(part, str | list) else torch.as_tensor(part) for part in parts)


@dataclass(frozen=True)
class Prepared(Sequence[Example]):
    examples: SiloExamples
    recipe: Recipe
    training: bool

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, row: Any) -> Any:
        return self.recipe.prepare(_tensors(self.examples[row]), self.training)


@dataclass(frozen=True)
class _Collated:
    """A loader's dataset, whose keys are the rows of a batch."""

    dataset: Any
    recipe: Recipe
    is_untouched: bool

    def __getitem__(self, rows: Array) -> Any:
        if self.is_untouched:
            return _tensors(self.dataset.examples.batch(rows))
        return self.recipe.collate([self.dataset[row] for row in rows.tolist()])


def moved(value: Any, device: Any, dtype: Any = None) -> Any:
    if torch.is_tensor(value):
        return value.to(device, dtype if value.is_floating_point() else None, non_blocking=True)
    if isinstance(value, Mapping):
        return {name: moved(part, device, dtype) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [moved(part, device, dtype) for part in value]
    return value


def on_device(batch: Example, network: Network) -> Example:
    *inputs, targets = batch
    return *moved(inputs, network.device, network.dtype), moved(targets, network.device)


def _whole(batch: Any) -> Any:
    return batch


@dataclass
class DeviceBatches:
    dataset: Sequence[Example]
    rows: Sequence[Array]
    recipe: Recipe
    network: Network

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Example]:
        network, workers = self.network, self.recipe.workers
        collated = _Collated(self.dataset, self.recipe, network.is_untouched)
        on_gpu = network.device.type == "cuda"
        if workers is None and on_gpu and not network.is_plain:
            workers = min(_GPU_WORKERS, (os.cpu_count() or 1) - 1)
        loaded: Any = map(collated.__getitem__, self.rows)
        if workers and len(self.rows) > 1:
            loaded = torch.utils.data.DataLoader(
                collated,
                batch_size=None,
                sampler=self.rows,
                collate_fn=_whole,
                num_workers=workers,
                pin_memory=on_gpu,
            )
        return (on_device(batch, network) for batch in loaded)
