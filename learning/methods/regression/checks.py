"""Refusals that name the columns, in place of a regression table that would be wrong."""

from collections.abc import Iterable
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ....core.settings import suggestion
from ...cells.columns import MISSING_LEVEL, Column, exactly
from ...disclosure.counts import Count
from ...method.study import Training
from ...method.sums import Rows
from .inference import INTERCEPT

if TYPE_CHECKING:
    from .regression import Regression

MAX_TERMS = 2001  # a silo sends half of their square in one sum
# Below this ratio of eigenvalues, float64 no longer gives standard errors to about six digits.
_COLLINEAR = 1e-11
GRADIENT_KEYS = (
    *("sample", "local_epochs", "batch_size", "learning_rate", "server_learning_rate"),
    *("momentum", "mu", "stop_at", "patience"),
)


def listed(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:12]) + (f" and {len(quoted) - 12} more" if len(quoted) > 12 else "")


def refuse_keys(training: Training, keys: Iterable[str], why: str) -> None:
    """Refuse `[training]` keys that would be ignored."""
    for key in keys:
        if getattr(training, key) != Training.model_fields[key].default:
            raise CosiloError(f"[training] {key} {why}")


def check_settings(method: "Regression") -> None:
    options, names = method.shared, method.names
    if not names:
        raise CosiloError("The model has no terms. List its columns under [features].")
    if INTERCEPT in method.design.names:
        raise CosiloError(f"A feature may not be named {INTERCEPT!r}. Rename the column.")
    if len(names) > MAX_TERMS:
        raise CosiloError(
            f"The model has {len(names)} terms, and the limit is {MAX_TERMS}. "
            "Merge levels, or leave features out."
        )
    roles = [column.name for column in method.outcomes()]
    if len(set(roles)) < len(roles):
        raise CosiloError("[model] names one column for two roles. Give each its own column.")
    for name in options.initial:
        if name not in names:
            raise CosiloError(f"initial: the model has no term {name!r}; {suggestion(name, names)}")
    if options.initial and method.training.warm_start is not None:
        raise CosiloError("initial and warm_start both say where to start. Remove one.")
    if method.exact:
        why = 'is for gradient steps, not the exact fit. Remove it, or set strategy = "fedavg".'
        refuse_keys(method.training, GRADIENT_KEYS, why)
    if options.robust and (options.ridge or not method.exact):
        raise CosiloError(
            'robust needs strategy = "newton" and no ridge, since only that fit has standard '
            "errors. Remove one of them."
        )


def involved(method: "Regression", directions: Array) -> list[str]:
    """The terms that take a real part in any of these columns of weights."""
    sizes = np.linalg.norm(directions.reshape(len(method.names), -1), axis=1)
    if method.intercept and len(sizes) > 1 and sizes[1:].max() > 1e-3 * sizes[0]:
        sizes[0] = 0
    return [name for name, size in zip(method.names, sizes, strict=True) if size > sizes.max() / 50]


def collinearity(method: "Regression", state: Arrays, hessian: Array) -> str | None:
    """What is wrong, if the mean loss's Hessian at the start is flat in some direction."""
    values, vectors = np.linalg.eigh(hessian)
    flat = values <= _COLLINEAR * max(values[-1], method.typical_curvature(state))
    if not flat.any():
        return None
    names = involved(method, vectors[:, flat])
    within = "" if method.intercept or not method.centered else " within the silos"
    if len(names) == flat.sum():
        return (
            f"The values of {listed(names)} are constant{within}, and so collinear with the "
            "baseline: no effect can be estimated. Leave the column out."
        )
    return (
        f"The terms {listed(names)} are collinear{within}: one follows from the others, so their "
        "effects cannot be told apart. Leave one out, or set ridge in [model]."
    )


class Opening(Count):
    """`Count`, with the cells of interactions, and one more sum for the outcome's totals.

    A warm start's model becomes `_warm`, so that terms are scaled by today's rows.
    """

    steps = steps_per_round = 3
    reveals = f"{Count.reveals}; then the outcome's sum"

    def __init__(self, method: "Regression") -> None:
        super().__init__(method, exact=method.exact)
        self.method = method

    def begin(self, state: Arrays) -> Arrays:
        if "weights" not in state:
            return state
        if len(state["weights"]) != len(self.method.names):
            raise CosiloError("The warm start's model has other terms. Remove warm_start.")
        return {"step": state["step"], "_warm": self.method.estimates(state)}

    def _groups(self, state: Arrays, column: Column) -> dict[str, pl.Expr]:
        """The groups of rows that a feature's terms single out, as they are after imputing."""
        name, values = column.name, exactly(column.name)
        groups = {f"{name}={level}": values == code for code, level in enumerate(column.levels)}
        if not column.levels:
            two_valued = state["two_valued"][self.numbers.index(name)]
            zero = f"{name}=0" if two_valued else None
            groups = {zero: values == 0} if zero else {}
            groups[f"{name}=1" if two_valued else f"{name} not 0"] = values != 0
        if not column.required:
            groups[f"{name}={MISSING_LEVEL}"] = values.is_null()
        return groups

    def _training_cells(self, state: Arrays) -> dict[str, pl.Expr]:
        cells = super()._training_cells(state)
        for name, two_valued in zip(self.numbers, state["two_valued"], strict=True):
            values, knots = (
                exactly(name),
                self.features[name].knots if name in self.features else (),
            )
            if not two_valued:  # a term that is zero in all but a few rows singles those out
                cells[f"The non-zero part of {name!r}"] = values != 0
            if knots:
                cells[f"The spline of {name!r} below {knots[2]:g}"] = values < knots[2]
                cells[f"The spline of {name!r} above {knots[-3]:g}"] = values > knots[-3]
        for columns in self.method.design.interactions:
            for groups in product(*(self._groups(state, column).items() for column in columns)):
                name = ":".join(name for name, _ in groups)
                cells[f"The interaction's cell {name!r}"] = pl.all_horizontal(g for _, g in groups)
        return cells

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        if state["step"] == 2:
            return {"totals": self.method.totals(rows.train)}, local
        given, local = super().contribute(state, rows, local)
        if state["step"] == 0:  # a silo whose rows say nothing is no cover for the others
            given["idle"] = np.array(not self.method.informs(rows.train), np.int64)
            given["without_test"] = np.array(not self.method.informs(rows.test), np.int64)
        return given, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        if state["step"] == 0:
            state = super().advance(state, total)
            if self.agreed.fewest(self.sample_share) - total["idle"] < self.agreed.min_silos:
                raise CosiloError(
                    f"A sum could have fewer than {self.agreed.min_silos} silos (min_silos) with "
                    f"{self.method.evidence}. Check the outcome's coding, or add silos."
                )
            return state
        if state["step"] == 1:
            state = super().advance(state, total)
            if self.method.exact and not self.method.shared.ridge:
                self._check_counts(state)
            return state
        state = state | {"totals": total["totals"]}
        self.method.check_outcome(state)
        return state

    def _check_counts(self, state: Arrays) -> None:
        names, counts = self.method.names, self.counts(state)
        empty = [cell for cell, rows in counts.items() if not rows and cell.startswith("Level")]
        if empty:
            raise CosiloError(
                " ".join(f"{cell} is empty in every silo." for cell in empty[:10])
                + " An effect cannot be estimated from no rows. Remove the level from [features]."
            )
        if state["rows"] <= len(names):
            raise CosiloError(
                f"Too few rows: {int(state['rows'])} for {len(names)} parameters "
                f"({listed(names)}). Leave features out, merge levels, or add silos."
            )
