"""An encoder under a linear head. Importing this imports PyTorch."""

from typing import Any

import torch
from torch import nn


class Headed(nn.Module):  # type: ignore[misc]
    """Encodes each of its first `columns` inputs. The head reads those and any other features."""

    def __init__(self, encoder: Any, columns: int, features: int, outputs: int) -> None:
        super().__init__()
        self.encoder, self.columns = encoder, columns
        self.head = nn.Linear(columns * encoder.width + features, outputs)
        # A random head would first undo what the encoder knows: Kumar et al., "Fine-Tuning Can
        # Distort Pretrained Features and Underperform Out-of-Distribution" (ICLR 2022).
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, *inputs: Any) -> Any:
        encoded = map(self.encoder, inputs[: self.columns])
        # Bases differ in the scale of their vectors, and one learning rate should suit them all.
        scaled = [nn.functional.layer_norm(vectors, vectors.shape[1:]) for vectors in encoded]
        return self.head(torch.cat([*scaled, *inputs[self.columns :]], dim=1))


def add_lora(model: Any, part: Any, rank: int) -> None:
    """Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models" (ICLR 2022)."""
    from peft import LoraConfig, inject_adapter_in_model

    layers = {m for m in part.modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    names = [n for n, m in model.named_modules() if m in layers and getattr(m, "groups", 1) == 1]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names), model)
