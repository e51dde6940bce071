"""Learning an inverse Hessian from gradients alone.

Nocedal and Wright, "Numerical Optimization" (2nd ed., 2006), equation 6.17.
"""

import numpy as np

from ....core.arrays import Array


def bfgs(pace: Array, step: Array, turn: Array) -> Array:
    """The pace under which the change of gradient `turn` would have called for `step`."""
    bend = float(step @ turn)
    if bend <= 1e-18:
        return pace
    pace = pace * np.clip(bend / (turn @ pace @ turn), 1, 2)  # BFGS is slow to lengthen steps
    paced = pace @ turn
    cross = np.outer(step, paced)
    updated: Array = (
        pace + ((1 + turn @ paced / bend) * np.outer(step, step) - cross - cross.T) / bend
    )
    return updated
