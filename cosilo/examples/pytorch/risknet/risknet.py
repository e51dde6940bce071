"""A network for cosilo. Every silo's operator reads this file, installs it and allows it."""

from torch import nn


def build(inputs: int, outputs: int, width: int = 32) -> nn.Module:
    """It is given standardised features, and returns logits, or the standardised target."""
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.BatchNorm1d(width),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(width, outputs),
    )
