"""Softmax or logistic regression in NumPy alone."""

import numpy as np
from scipy.special import expit, softmax

from cosilo.plugin import ArrayRecipe


class Softmax(ArrayRecipe):
    learning_rate = 0.1

    def initial(self, inputs, outputs, rng):
        return {"slopes": np.zeros((inputs, outputs)), "bias": np.zeros(outputs)}

    def forward(self, weights, features):
        return features @ weights["slopes"] + weights["bias"]

    def train(self, weights, round):
        for features, labels in round.batches:
            logits = self.forward(weights, features)
            if self.task == "binary":
                errors = expit(logits) - labels[:, None]
            else:
                errors = softmax(logits, axis=1) - np.eye(logits.shape[1])[labels]
            weights["slopes"] -= round.learning_rate * features.T @ errors / len(labels)
            weights["bias"] -= round.learning_rate * errors.mean(axis=0)
        return weights
