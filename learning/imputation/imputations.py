"""The same fit on the rows of every imputation, all in the same sums."""

from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

from ...core.arrays import nested, under
from ...core.settings import listed
from ..features.scaling import Completed
from ..method import Arrays, Method, Outcome, Rows, Sum, Sums
from ..method.abreast import Abreast
from ..method.sums import Measure
from .equations import ChainedEquations

T = TypeVar("T")
_OWN = "imputing"  # the name under which its own arrays are shown
_MOST_KEPT = 10_000_000  # cells of all the imputations' terms, which a silo keeps between sums


class Imputations:
    """Runs a fit on each imputation's completed rows. `parts` has the fit's sums for each."""

    def __init__(self, method: Method, parts: Sequence[Sequence[Sum]], has_sites: bool) -> None:
        self._method, self._count = method, len(parts)
        self._equations = ChainedEquations(method, len(parts), has_sites)
        for chain, sums in enumerate(parts):
            for sum in sums:  # in place, since its fit holds on to it
                sum.measure = partial(self._on_completed, chain, sum.measure)
        self._abreast = Abreast(dict(enumerate(parts)), led=True)
        for joined in self._abreast.sums:
            joined.measure = partial(self._with_draws, joined.measure)
        self.sums = [*self._equations.sums, *self._abreast.sums]

    def _with_draws(self, measure: Measure, shown: Arrays, rows: Rows) -> Arrays:
        own = under(_OWN, shown)
        rows.memo[self] = own, hash(tuple(array.tobytes() for _, array in sorted(own.items())))
        return dict(measure({n: a for n, a in shown.items() if not n.startswith(_OWN)}, rows))

    def _on_completed(self, chain: int, measure: Measure, shown: Arrays, rows: Rows) -> Arrays:
        own, key = rows.memo[self]

        def completed() -> dict[str, Any]:
            return {"train": self._equations.completed(own, rows, chain), "memo": {}}

        is_small = rows.train.height * self._equations.terms * self._count <= _MOST_KEPT
        changes = rows.remember((self, key, chain), completed) if is_small else completed()
        same = {field.name: getattr(rows, field.name) for field in fields(Rows)}
        return dict(measure(shown, Completed(**same | changes, recorded=rows.train)))

    def run(self, runs: Sequence[Sums[T]]) -> Sums[list[T]]:
        """The result of each imputation; or of one, if no value had to be drawn."""
        state = yield from self._equations.run()
        wanted = dict(enumerate(runs if self._equations.drawn else runs[:1]))
        return [*(yield from self._abreast.run(wanted, nested(_OWN, state))).values()]

    def outcome(self) -> Outcome:
        """The notes that tell how the missing values were imputed."""
        equations, method, notes = self._equations, self._method, []
        if equations.drawn:
            sources = "the other features, the outcome and the silo"
            sources = sources if equations.has_sites else "the other features and the outcome"
            notes.append(
                f"Missing values of {', '.join(equations.drawn)} were imputed {self._count} times "
                f"by chained equations ({equations.cycles} cycles), from {sources}. The results "
                "are combined by Rubin's rules"
                + ", with Barnard and Rubin's degrees of freedom" * method.fits
                + "."
            )
        if not equations.settled:
            notes.append(
                "The imputations were still changing in their last cycle. Leave out a feature "
                "that is mostly missing, or that nearly follows from the others."
            )
        if equations.few:
            notes.append(
                f"Fewer than {method.agreed.min_cell} patients (min_cell) lack "
                f"{listed(equations.few)}, so the pooled mean or commonest level stands in."
            )
        return Outcome(notes=notes)
