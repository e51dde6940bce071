"""Segmentation by a small U-Net, with a loss and a metric of its own."""

import torch
from torch import nn
from torch.nn import functional

from cosilo.plugin import Recipe


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(2, outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down, self.bottom = block(1, width), block(width, 2 * width)
        self.up = nn.Sequential(block(3 * width, width), nn.Conv2d(width, 1, 1))

    def forward(self, images):
        fine = self.down(images)
        coarse = self.bottom(functional.max_pool2d(fine, 2))
        return self.up(torch.cat([fine, functional.interpolate(coarse, fine.shape[2:])], dim=1))


def overlap(found, masks):
    """For each image, the numerator and the denominator of Dice's coefficient."""
    return 2 * (found * masks).flatten(1).sum(1), (found + masks).flatten(1).sum(1)


class Segmenter(Recipe):
    rounds, batch_size, learning_rate = 10, 16, 0.01
    metrics = {"dice": lambda logits, masks: overlap(logits > 0, masks)}

    def network(self, inputs, outputs):
        return UNet(width=8)

    def prepare(self, example, training):
        image, mask = example
        if training and torch.rand(()) < 0.5:
            image, mask = image.flip(-1), mask.flip(-1)
        return image, (mask > 0).float()

    def loss(self, logits, masks):
        shared, whole = overlap(logits.sigmoid(), masks)
        pixels = functional.binary_cross_entropy_with_logits(logits, masks, reduction="none")
        return pixels.flatten(1).mean(1) + 1 - (shared + 1) / (whole + 1)

    def predict(self, logits):
        masks = (logits[:, 0] > 0).int()
        return {"area": masks.sum((1, 2)), "prediction": masks}
