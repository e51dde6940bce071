"""A treatment's effect in all patients, or in the levels of one feature."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ....core.results import Table
from ...imputation.pooling import pooled_table
from ...imputation.rubin import pooled
from ...method import Array, Arrays, Outcome, Rows, Sum, Sums
from ...method.outcome import ForestPlot
from ...weighting.weighting import Weighting
from .heterogeneity import FEWEST_SILOS, heterogeneity, moments, own_estimates
from .inference import INTERVAL, Coefficients, exp, in_words, wald
from .likelihood import Likelihood
from .objective import Solved
from .standardisation import Standardisation
from .treatment import Treatment
from .wald_tests import joint_test

_FEW_SILOS = "Too few silos have both treatments and differing outcomes to measure heterogeneity."


class Contrasts(NamedTuple):
    """A treatment's effects in one fit: for each group, each later arm against the first."""

    measures: dict[str, Arrays]  # with "estimate" and "std_error"; a ratio's are of its log
    freedom: Array
    means: Array | None  # by group and arm, the standardised risk or rate
    heterogeneity: Table | None = None


class Effects:
    """Estimates the effects. With sites, `within` is a silo's likelihood with its own baseline."""

    def __init__(
        self,
        treatment: Treatment,
        subgroup: str | None,
        means: Standardisation | None,
        within: Callable[[Arrays, Rows], Likelihood] | None,
        min_silos: int,
        weighting: Weighting | None,
    ) -> None:
        self._weighting = weighting
        self._treatment, self._subgroup, self._means = treatment, subgroup, means
        self._within, self._fewest = None if subgroup else within, max(min_silos, FEWEST_SILOS)
        predicted = "the summed predictions under each treatment, and their gradients"
        self.predicted = Sum(self._predicted, predicted, name="effects")
        spread = "the moments of the silos' own estimates of the treatment's effect"
        self.spread = Sum(self._spread, spread, name="effects")
        self.sums = [self.predicted, self.spread] if within else [self.predicted]

    def _predicted(self, model: Arrays, rows: Rows) -> Arrays:
        treatment, frame = self._treatment, rows.train
        groups = treatment.members(self._subgroup, frame)
        if self._weighting:
            groups *= self._weighting.weights(model, frame)
        first, *later = (groups @ treatment.design.matrix(model, a) for a in treatment.arms(frame))
        sums = {"rows": groups.sum(axis=1), "changes": np.stack(later, axis=1) - first[:, None]}
        if self._means:
            sums |= self._means.sums(model, frame, treatment.arms(frame), groups)
        if self._within:
            sums["silos"] = (self._own(model, rows)[1] > 0).astype(np.int64)
        return sums

    def _own(self, model: Arrays, rows: Rows) -> tuple[Array, Array]:
        assert self._within is not None
        return own_estimates(self._within(model, rows), model["weights"], model["places"])

    def _spread(self, model: Arrays, rows: Rows) -> Arrays:
        return {"moments": moments(*self._own(model, rows)) * model["cleared"][:, None]}

    def run(self, solved: Solved, found: Coefficients) -> Sums[Contrasts]:
        places = np.array([list(found.names).index(term) for term in self._treatment.terms])
        shown = solved.model | {"robust": np.array(bool(solved.robust)), "places": places}
        total = yield from self.predicted(shown)
        changes = total["changes"] / total["rows"][:, None, None] * solved.model["scale"]
        linear = found.combined(changes := found.widened(changes.reshape(-1, changes.shape[-1])))
        measures = self._means.contrasts(total, solved) if self._means else {}
        measures.setdefault(found.ratio or "mean_difference", linear)
        means = total["means"] / total["exposure"][:, None] if self._means else None
        measured = Contrasts(measures, found.freedom.each(changes), means)
        if not self._within:
            return measured
        between = yield from self._between(shown, total["silos"], solved, found)
        return measured._replace(heterogeneity=between)

    def tables(self, found: Coefficients, imputations: Sequence[Contrasts]) -> dict[str, Table]:
        treatment, subgroup, first = self._treatment, self._subgroup, imputations[0]
        effects: Table = []
        for measure in first.measures:
            each = [imputation.measures[measure] for imputation in imputations]
            both = (np.array([own[key] for own in each]) for key in ("estimate", "std_error"))
            estimates, errors, freedom = pooled(next(both), next(both), first.freedom)
            columns = {"estimate": estimates} | wald(estimates, errors, freedom)
            if measure.endswith("_ratio"):
                columns |= {key: exp(columns[key]) for key in INTERVAL}
            rows = product(treatment.groups(subgroup), treatment.terms)
            effects += [
                {"measure": measure, "treatment": term, "subgroup": group}
                | {key: float(columns[key][i]) for key in (*INTERVAL, "p_value")}
                for i, (group, term) in enumerate(rows)
            ]
        tables = {"effects": effects}
        if subgroup is not None:
            pair = treatment.column.name, subgroup
            crossed = [i for i, term in enumerate(found.terms) if set(term.features) == set(pair)]
            tables["tests"] = [joint_test(found, ":".join(pair), crossed)]
        elif self._means:
            means = np.mean([own.means[0] for own in imputations if own.means is not None], axis=0)
            arms = zip(treatment.groups(treatment.column.name), means.tolist(), strict=True)
            tables["standardised"] = [{"arm": arm, self._means.name: mean} for arm, mean in arms]
        if first.heterogeneity is not None:
            tables["heterogeneity"] = pooled_table([own.heterogeneity or [] for own in imputations])
        return tables

    def _between(
        self, shown: Arrays, silos: Array, solved: Solved, found: Coefficients
    ) -> Sums[Table]:
        """The heterogeneity. A robust variance widens each silo's as it widens the pooled one."""
        assert solved.covariance is not None and solved.inverse is not None
        places = shown["places"]
        dispersions = (np.diag(solved.covariance) / np.diag(solved.inverse))[places]
        if not (cleared := (silos >= self._fewest) & (dispersions > 0)).any():
            return []
        sums = (yield from self.spread(shown | {"cleared": cleared}))["moments"]
        units = shown.get("target_scale", 1.0) / shown["scale"][places - found.intercepts]
        measure = f"log_{found.ratio}" if found.ratio else "mean_difference"
        return [
            {"measure": measure, "treatment": self._treatment.terms[i]}
            | heterogeneity(sums[i], int(silos[i]), dispersions[i], units[i])
            for i in np.flatnonzero(cleared)
        ]


def effects_outcome(tests: Table, parts: Sequence[dict[str, Table]]) -> Outcome:
    """All the effects and their forest plot, from the model's tables and then each subgroup's."""
    effects: list[dict[str, Any]] = [row for tables in parts for row in tables["effects"]]
    measures = list(dict.fromkeys(row["measure"] for row in effects))
    effects.sort(key=lambda row: measures.index(row["measure"]))
    every = [*tests, *(row for tables in parts[1:] for row in tables["tests"])]
    tables = {"effects": effects, "tests": list({row["term"]: row for row in every}.values())}
    tables |= {name: table for name, table in parts[0].items() if table and name not in tables}
    between = parts[0].get("heterogeneity")
    drawn = [row for row in effects if row["measure"] == measures[0]]
    arms = {row["treatment"] for row in drawn}
    labels = [
        f"{row['treatment']}, " * (len(arms) > 1) + (row["subgroup"] or "All") for row in drawn
    ]
    values, low, high = ([row[key] for row in drawn] for key in INTERVAL)
    title, is_ratio = f"Effect of {', '.join(sorted(arms))}", measures[0].endswith("_ratio")
    forest = ForestPlot(title, in_words(measures[0]), labels, values, low, high, is_ratio)
    return Outcome(tables=tables, plots={"effects": forest}, notes=[_FEW_SILOS] * (between == []))
