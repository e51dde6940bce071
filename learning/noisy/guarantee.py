"""The guarantee of a private run, for a reader who is no specialist."""

import math

from ..method.study import Privacy

_UNIT = {
    "patient": "any one patient's rows in a silo",
    "silo": "all the rows of any one silo",
}
_TRUST = {
    "shared": "The silos add the noise in shares. The guarantee holds against the coordinator "
    "together with any one other silo, if the rest follow the protocol.",
    "none": "Each silo adds all of the noise itself, so the guarantee holds whatever the "
    "coordinator and the other silos do.",
}


def guarantee(privacy: Privacy, epsilon: float) -> str:
    """The guarantee in words, for a run that spent `epsilon`."""
    shown = math.ceil(epsilon * 1000) / 1000  # never claim more than holds
    factor = f"{math.ceil(100 * math.exp(shown)) / 100:,.2f}" if shown < 14 else f"e^{shown:g}"
    return (
        f"Each run is differentially private with epsilon {shown:g} and delta {privacy.delta:g}. "
        f"Adding or removing {_UNIT[privacy.protect]} makes any result at most {factor} times as "
        f"likely, plus a chance of {privacy.delta:g}. That covers the model, the counts, the "
        f"metrics and every sum that the coordinator sees. {_TRUST[privacy.trust]} "
        "Each further run on the same rows adds to the cost."
    )
