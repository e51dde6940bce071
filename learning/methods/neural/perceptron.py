"""The arithmetic of a multilayer perceptron with ReLU units, on one flat vector of weights."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ....core.arrays import Array


class Perceptron:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.shapes = list(pairwise(sizes))
        self.size = sum((inputs + 1) * outputs for inputs, outputs in self.shapes)

    def layers(self, weights: Array) -> list[Array]:
        """Views of the weights: a matrix for each layer, whose last row is the bias."""
        layers, start = [], 0
        for inputs, outputs in self.shapes:
            end = start + (inputs + 1) * outputs
            layers.append(weights[start:end].reshape(inputs + 1, outputs))
            start = end
        return layers

    def initial(self, rng: np.random.Generator) -> Array:
        """He et al., "Delving Deep into Rectifiers" (ICCV 2015), with small outputs."""
        weights = np.zeros(self.size, np.float32)
        layers = self.layers(weights)
        for layer in layers:
            layer[:-1] = rng.normal(0, np.sqrt(2 / (len(layer) - 1)), layer[:-1].shape)
        # Without biases every unit bends at the mean, and a curve in few inputs is learnt slowly.
        for first in layers[:-1][:1]:
            first[-1] = rng.normal(0, 0.5, first.shape[1])
        layers[-1] *= 0.3
        return weights

    def activations(self, weights: Array, inputs: Array) -> list[Array]:
        """Each layer's input, and last the outputs."""
        values = [inputs]
        for depth, layer in enumerate(self.layers(weights), 1):
            value = values[-1] @ layer[:-1]
            value += layer[-1]
            values.append(np.maximum(value, 0, out=value) if depth < len(self.shapes) else value)
        return values

    def deltas(self, weights: Array, activations: list[Array], errors: Array) -> list[Array]:
        """Backpropagation: each row's gradient in each layer's outputs."""
        deltas = [errors]
        for layer, value in zip(self.layers(weights)[:0:-1], activations[-2:0:-1], strict=True):
            deltas.append(deltas[-1] @ layer[:-1].T * (value > 0))
        return deltas[::-1]

    def summed(self, activations: list[Array], deltas: list[Array]) -> Array:
        """The gradient in the weights, summed over the rows."""
        gradient = np.empty(self.size, deltas[0].dtype)
        for layer, value, delta in zip(self.layers(gradient), activations, deltas, strict=False):
            np.matmul(value.T, delta, out=layer[:-1])
            delta.sum(axis=0, out=layer[-1])
        return gradient
