"""The columns of Z in the order that all silos share, and the two stages that test them."""

from collections.abc import Collection, Sequence

import numpy as np
from pydantic import TypeAdapter

from ..method import Array
from .published import Published, Role

# The products of the first stage's columns are only counts. So whoever they single out has left
# before any value is multiplied by them.
SUMMED = Role.LEVEL, Role.NUMBER, Role.EVENT, Role.TARGET
STAGES = (Role.LEVEL, Role.EVENT, Role.FLOW, Role.DRAWN), (*SUMMED, Role.WITHIN)
TERMS = Role.LEVEL, Role.NUMBER
_RELEASES = TypeAdapter(list[Published])


class Layout:
    """One stage's columns, of the earlier releases and then of this one."""

    def __init__(self, releases: Sequence[Published], stage: int) -> None:
        self.releases = releases
        roles = np.array([role for release in releases for role in release.roles], np.int64)
        owners = np.repeat(np.arange(len(releases)), [len(release.roles) for release in releases])
        self.taken = np.isin(roles, STAGES[stage])  # of all their columns
        self.roles, self.owners = roles[self.taken], owners[self.taken]
        self.new: Array = self.owners == len(releases) - 1

    def within(self) -> list[Array]:
        """The columns of each model that has an intercept for every silo."""
        own = self.of([Role.WITHIN])
        models = np.cumsum(~own)
        return [own & (models == model) for model in np.unique(models[own])]

    def of(self, roles: Collection[Role]) -> Array:
        return np.isin(self.roles, list(roles))


def packed(releases: list[Published]) -> Array:
    return np.frombuffer(_RELEASES.dump_json(releases), np.uint8)


def unpacked(array: Array) -> list[Published]:
    return _RELEASES.validate_json(array.tobytes())
