"""A small convolutional network for grey images of 28 by 28 pixels."""

from torch import nn

from cosilo.plugin import Recipe


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU(), nn.MaxPool2d(2))


class SmallCnn(Recipe):
    rounds, batch_size, learning_rate = 30, 64, 0.002  # a study's [training] overrides these
    adjusts_labels = True  # the silos hold different classes

    def __init__(self, channels=(16, 32), hidden=128):  # the study's settings
        self.channels, self.hidden = channels, hidden

    def network(self, inputs, outputs):
        first, second = self.channels
        return nn.Sequential(
            block(1, first),
            block(first, second),
            nn.Flatten(),
            nn.Linear(second * 7 * 7, self.hidden),
            nn.ReLU(),
            nn.Linear(self.hidden, outputs),
        )
