"""Menon et al., "Long-Tail Learning via Logit Adjustment" (ICLR 2021), for silos that differ."""

import numpy as np

from ....core.arrays import Array


def logit_adjustment(labels: Array, base_rates: Array) -> Array:
    """The log of how much likelier each class is in this silo than in all.

    Added to the logits in training, it leaves the network nothing to learn from a silo's mix of
    classes. `base_rates` are the pooled classes' logits, or for two classes the log odds.
    """
    pooled = np.exp(np.append(0, base_rates) if len(base_rates) == 1 else base_rates)
    pooled /= pooled.sum()
    counts = np.bincount(labels.astype(np.int64), minlength=len(pooled))
    shift = np.log((counts / pooled + len(pooled)) / (len(labels) + len(pooled)))
    return np.asarray(np.diff(shift) if len(base_rates) == 1 else shift)
