"""At the coordinator: a table's earlier releases, from the lists that its members give."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...core.errors import CosiloError
from ...core.settings import listed
from ..method import Array
from .layout import SUMMED, Layout
from .published import Published
from .spans import Root, rank

MAX_COLUMNS = 2000  # of all earlier releases; a silo sends half of their square in one sum
WAIVE = 'add waive = "the reason" to the study, which every operator must accept'


class Overlap(CosiloError):
    """A study is refused for what it would give away beside an earlier release."""


def earlier_releases(lists: Mapping[str, Sequence[Published]], new: Published) -> list[Published]:
    """Oldest first. A waiver leaves out those that cannot be tested, and so they are forgotten."""
    ages: dict[Published, int] = {}
    for own in lists.values():
        for age, release in enumerate(reversed(own)):
            ages[release] = max(age, ages.get(release, 0))
    releases = []
    for release in sorted(ages, key=lambda release: (-ages[release], release.run)):
        lost = [silo for silo in release.silos if release not in lists.get(silo, [release])]
        if release.run != new.run and not lost:
            releases.append(release)
        elif release.run != new.run and not new.waived:
            raise CosiloError(
                f"Silo {listed(lost)} has no memory of run {release.run} of {release.study}, so "
                "this study cannot be tested against it. Resume that run if it was interrupted, "
                f"restore the silo's .cosilo folder from a backup, or {WAIVE}."
            )
    # One wide model may be repeated, however many terms it has.
    if sum(sorted(len(release.roles) for release in releases)[:-1]) > MAX_COLUMNS:
        if not new.waived:
            raise CosiloError(
                f"The table's earlier releases hold over {MAX_COLUMNS:,} different sums, which is "
                f"as many as can be tested. To forget the older half, {WAIVE}."
            )
        while sum(len(release.roles) for release in releases) > MAX_COLUMNS // 2:
            del releases[0]
    return releases


def check_members(layout: Layout, root: Root) -> None:
    """Refuse sums that earlier ones match in today's silos, if those also held a silo that is not
    here. The difference would be that silo's, and its patients cannot be tested without it."""
    releases, used = layout.releases, layout.of(SUMMED)
    wider = [
        i for i, release in enumerate(releases) if set(release.silos) - set(releases[-1].silos)
    ]

    def gain(old: Array) -> int:
        return rank(root.matrix[:, used & (old | layout.new)]) - rank(root.matrix[:, used & old])

    known = ~np.isin(layout.owners, wider) & ~layout.new
    if not wider or gain(~layout.new) == (alone := gain(known)):
        return
    for i in reversed(wider):
        if gain(known := known | (layout.owners == i)) < alone:
            gone = sorted(set(releases[i].silos) - set(releases[-1].silos))
            raise Overlap(
                f"Run {releases[i].run} of {releases[i].study} had silo {listed(gone)} too, so "
                "the difference from its results would be that silo's own. Run the study with the "
                f"same silos, or {WAIVE}."
            )
