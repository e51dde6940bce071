"""The risk of an event by the end of each of a few steps, from cause-specific hazards.

It is the integral of freedom from every cause over the event's own hazard: Cheng, Fine and Wei,
"Prediction of cumulative incidence function under the proportional hazards model" (Biometrics,
1998). Within a step, only the `lead` is known of how the two hazards rise beside each other.
"""

import numpy as np

from ...method import Array

_PIECES = 64  # of a step
_LARGEST_LOG = 300.0


def incidence(steps: Array, etas: list[Array]) -> Array:
    """By row and step, given each row's linear predictor for the event and any competing one.

    `steps` has, by row, kind and step: the rise of the event's baseline and, if another competes,
    the rise of that one's and its lead. That is the mean share of its rise that has passed at an
    event, which is a half if both rise alike.
    """
    ratios = np.exp(np.minimum(etas, _LARGEST_LOG))[:, :, None]
    own = steps[:, 0] * ratios[0]
    if len(etas) == 1:
        return np.asarray(-np.expm1(-own.cumsum(axis=1)))
    other, lead = steps[:, 1] * ratios[1], np.clip(steps[:, 2], 0.01, 0.99)
    # The hazard that is ahead rises as 1 - (1 - u)^k of the other's share u, which has that mean.
    power = np.maximum(lead, 1 - lead) / np.minimum(lead, 1 - lead)
    free, risk = np.exp(-((own + other).cumsum(axis=1) - own - other)), np.zeros_like(own)
    for start in np.arange(_PIECES) / _PIECES:
        ahead = (1 - start) ** power - (1 - start - 1 / _PIECES) ** power
        mine = own * np.where(lead < 0.5, ahead, 1 / _PIECES)
        both = mine + other * np.where(lead < 0.5, 1 / _PIECES, ahead)
        leaving = free * -np.expm1(-both)
        risk, free = risk + leaving * mine / np.maximum(both, 1e-300), free - leaving
    return np.asarray(risk.cumsum(axis=1))
