"""The sums that settle the weights and check them, before anything is summed with them."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ...core.arrays import NO_ARRAYS, nested
from ...core.errors import CosiloError
from ...core.results import SUPPRESSED, Table
from ...core.settings import listed
from ..cells.columns import evaluated
from ..disclosure.groups import cells_of_columns, singled_out
from ..disclosure.patients import has_repeats
from ..features.design import Design
from ..method import Array, Arrays, Method, Outcome, Rows, Sum, Sums
from ..method.rules import Censored, Group, Terms
from .balance import Balance
from .weighting import WEIGHTING, Weighting, by_patient

# The coefficients are rounded, so that a rerun on another machine sums the very same columns.
_DECIMALS = 9
_LEAST_MEAN = 1e-9  # of the weights, under which the sum of their squares loses its digits
_LEAST_COVERED = 0.5  # of the target population, by each arm's weights
_ESTIMANDS = {
    "ate": "all patients (ATE)",
    "att": "the treated (ATT)",
    "overlap": "the patients who could have had either treatment (overlap weights)",
}
EVENER = (
    'Make the weights more even: cap them, or in propensity set trim or estimand = "overlap", or '
    "leave out a feature that nearly decides the treatment."
)


@dataclass(frozen=True)
class Weighed:
    shown: Arrays  # from which a silo has the weights
    rows: int  # that have any
    outcome: Outcome
    inverse: Array  # of the propensity model's Hessian
    products: Array  # of the patients' scores in that model

    def correction(self, levered: Array) -> Array:
        """What the weights' being estimated adds to the summed products of patients' influences.

        `levered` has a row for each influence: its sum over the rows, times their `levers`. This
        is the sandwich of the stacked equations: Lunceford and Davidian (Statistics in Medicine,
        2004). Further axes come first.
        """
        drift, shared = np.split(levered, 2, axis=-1)
        moved = drift @ self.inverse
        half = moved @ (shared + moved @ self.products / 2).swapaxes(-1, -2)
        return np.asarray(half + half.swapaxes(-1, -2))


class Weighing:
    """Finds and checks the weights. Without a propensity, the balance is of `design`'s terms."""

    def __init__(self, method: Method, weighting: Weighting, design: Design | None = None) -> None:
        self._method, self._weighting = method, weighting
        self._arms = weighting.arm_rows()
        self._numbers = [column.name for column in method.columns() if column.kind == "number"]
        self._fit = weighting.model.fitting() if weighting.model else None
        self._balance = Balance(weighting, design, method.agreed)
        reveals = "the sum of the weights and of their squares, in each arm, level and class"
        self._sizes = Sum(self._by_group, reveals, name="weights")
        reveals = "each arm's sums of the confounders, with and without the weights"
        self._balanced = Sum(self._by_arm, reveals, name="weights")
        self.has_model = bool(weighting.model)
        self.settling = [*(self._fit.sums if self._fit else ()), self._sizes]
        self.sums = [*self.settling, self._balanced]

    def _groups(self, two_valued: Array) -> list[Group]:
        """The arms, and then all others that the counts have cleared and the weights bear on."""
        method, flags = self._method, set(compress(self._numbers, two_valued))
        columns, rules = [c for c in method.columns() if not c.auxiliary], method.rules()
        cells = cells_of_columns(columns, method.analysis.features, flags)
        groups = [Group(f"The arm {label!r}", rows) for label, rows in self._arms.items()]
        for rule in rules:
            if isinstance(rule, Censored):
                del cells[rule.column, 0]
            elif isinstance(rule, Terms):
                groups += singled_out(
                    replace(rule, columns=columns), method.analysis.features, flags
                )
        return [*groups, *cells.values(), *(rule for rule in rules if isinstance(rule, Group))]

    def _by_group(self, shown: Arrays, rows: Rows) -> Arrays:
        frame = rows.train
        weights, target = self._weighting.with_target(shown, frame)
        clustered, sums = has_repeats(frame), []
        for group in self._groups(shown["two_valued"]):
            within = evaluated(group.rows.fill_null(False), frame)
            own = weights * within
            whose = by_patient(own, frame) if clustered else own
            sums.append([within.sum(), np.count_nonzero(own), own.sum(), own @ whose])
        return {"sums": np.array(sums, np.float64).T, "target": target.sum()}

    def _refuse_bad(self, total: Arrays) -> None:
        column, (rows, _, weights, _) = self._weighting.column, total["sums"][:, : len(self._arms)]
        if column and (empty := list(compress(self._arms, weights < _LEAST_MEAN * rows))):
            whose = f" of {listed(empty)}" if self._weighting.treatment else ""
            raise CosiloError(
                f"The weight {column.name!r} is zero, or nearly, in all rows{whose}. Check the "
                "column, or rescale it."
            )
        if not column and (weights <= _LEAST_COVERED * total["target"]).any():
            raise CosiloError(
                "No overlap: most of the patients whom the effect is for are like nobody in one "
                "arm, or have been trimmed. Keep those who could have had either treatment, with "
                '[where] or estimand = "overlap", or change trim.'
            )

    def settled(self) -> Sums[Arrays]:
        """What silos must be shown to weigh their rows, from `settling`."""
        counts, weighting, model = self._method.counts, self._weighting, NO_ARRAYS
        self._inverse = np.zeros((0, 0))
        if weighting.treatment and weighting.treatment in self._numbers:
            counts.require_two_values(weighting.treatment)
        if weighting.model and self._fit:
            weighting.model.counts = counts
            model, self._inverse = yield from self._fit.run()
            model = model | {"weights": model["weights"].round(_DECIMALS)}
        self._two_valued = counts.two_valued(self._numbers)
        total = yield from self._sizes(nested(WEIGHTING, model) | {"two_valued": self._two_valued})
        self._refuse_bad(total)
        self._sums, (rows, kept, weights, _) = total["sums"], total["sums"][:, : len(self._arms)]
        # A power of two brings their mean near 1, and changes no digit.
        self._unit = 2.0 ** np.round(np.log2(weights.sum() / kept.sum()))
        sizes = np.array([rows, weights / self._unit]).round(_DECIMALS - 3)
        return nested(WEIGHTING, model | {"unit": np.array(self._unit), "sizes": sizes})

    @property
    def _effective(self) -> Array:
        """By group, Kish's effective number of patients."""
        _, _, weights, squares = self._sums
        return np.asarray(weights**2 / np.where(squares > 0, squares, 1))

    def refuse_small(self) -> None:
        """Refuses weights that leave a group under `min_cell` patients. It follows `settled`."""
        least = self._method.agreed.fewest_patients
        small = (self._sums[0] > 0) & (self._effective < least - 1e-9)
        for group in compress(self._groups(self._two_valued), small):
            raise CosiloError(
                f"{group.label} counts as fewer than {least} patients (min_cell) under the "
                f"weights. {EVENER} Or merge rare levels."
            )

    def _by_arm(self, shown: Arrays, rows: Rows) -> Arrays:
        frame, weighting = rows.train, self._weighting
        weights, scores = weighting.weights(shown, frame), np.zeros((frame.height, 0))
        if weighting.model:
            scores = weighting.scores(shown, frame)
        return self._balance.sums(shown, frame, weights) | {
            "products": scores.T @ by_patient(scores, frame),
            "silos": np.array([weights.any(), weights.sum() > shown["most"]], np.int64),
        }

    def run(self, scaling: Arrays = NO_ARRAYS) -> Sums[Weighed]:
        """Settles and checks the weights, and measures balance. `scaling` is the design's."""
        agreed, shown = self._method.agreed, (yield from self.settled())
        self.refuse_small()
        rows, kept, weights, squares = self._sums[:, : len(self._arms)]
        # Other silos must hold as much weight as `min_cell` typical patients do.
        most = (
            weights.sum() - (agreed.min_cell - 1e-6) * squares.sum() / weights.sum()
        ) / self._unit
        more = {"most": np.array(most), "flags": self._balance.flags(self._method.counts)}
        total = yield from self._balanced(scaling | shown | more)
        if agreed.checks and (total["silos"][0] < agreed.min_silos or total["silos"][1]):
            raise CosiloError(
                f"The weights lie in fewer than {agreed.min_silos} silos (min_silos), or nearly "
                "all in one, so a result could be one silo's own. Check that all silos have "
                "weights on the same scale."
            )
        outcome = self._outcome() | self._balance.outcome(total, rows)
        return Weighed(shown, round(kept.sum()), outcome, self._inverse, total["products"])

    def _outcome(self) -> Outcome:
        weighting, (rows, kept) = self._weighting, self._sums[:2, : len(self._arms)].astype(int)
        hidden = self._method.agreed.small(rows - kept).any()
        table: Table = [
            {
                "group": label,
                "rows": int(rows[i]),
                "without_weight": SUPPRESSED if hidden else int(rows[i] - kept[i]),
                "effective_size": round(float(self._effective[i]), 1),
            }
            for i, label in enumerate(self._arms)
        ]
        if (propensity := weighting.propensity) is None:
            assert weighting.column is not None
            note = (
                f"Rows are weighted by {weighting.column.name}. Errors take the weights as known."
            )
        else:
            trim = propensity.trim
            trimmed = f" whose propensity is from {trim:g} to {1 - trim:g}" * bool(trim)
            note = (
                f"Rows are weighted by their propensity for {[*self._arms][1]}, given "
                f"{', '.join(propensity.features)}. The result is for "
                f"{_ESTIMANDS[propensity.estimand]}{trimmed}. Errors allow for the weights' being "
                "estimated."
            )
        return Outcome(tables={"weights": table}, notes=[note])
