"""The metrics, tables and plots that are read from the total of all silos' assay scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ....core.arrays import Arrays
from ....core.results import Table
from ...evaluation import scores
from ...method.outcome import Curves, ForestPlot, Line, Outcome, Plot
from .labels import error_metrics

_MAX_CURVES = 12


def assay_metrics(sums: Arrays, *, is_alone: bool) -> dict[str, float]:
    """Means over assays. `is_alone` tells that the sums are those of a single silo."""
    metrics = scores.silo_mean("auroc", sums["silo_auroc"])
    metrics |= scores.silo_mean("loss", sums["silo_loss"])
    # A silo comparing two models needs all its assays, not the heads that each shares.
    alone = {name.removesuffix("_silo_mean"): v for name, v in metrics.items()}
    if areas := [area for area in map(scores.auroc, sums["counts"]) if area is not None]:
        metrics["auroc"] = float(np.mean(areas))
    if labels := sums["counts"].sum() + sums["errors"][:, 0].sum():
        metrics["loss"] = float(sums["loss"] / labels)
    measured = [*map(error_metrics, sums["errors"])]
    for name in ("rmse", "r2"):
        if each := [found[name] for found in measured if name in found]:
            metrics[name] = float(np.mean(each))
    return metrics | alone if is_alone else metrics


def assay_tables(sums: Arrays, targets: Sequence[str], measured: Sequence[str]) -> Outcome:
    """The tables and plots of the shared assays, each of which has a line of its own."""
    table: Table = []
    areas: dict[str, float] = {}
    curves: list[Line] = []
    for slot, (target, counts) in enumerate(zip(targets, sums["counts"], strict=True)):
        if scores.auroc(counts) is not None:
            areas[target] = area = float(sums["auroc"][slot])
            labels, active = int(counts.sum()), int(counts[1].sum())
            table.append({"assay": target, "labels": labels, "active": active, "auroc": area})
            roc = scores.curves_of({"counts": counts}).plots["roc"]
            assert isinstance(roc, Curves)
            if len(curves) < _MAX_CURVES:
                curves.append(replace(roc.lines[0], label=target))
    errors_table: Table = [
        {"assay": target, "labels": int(errors[0]), "exact": int(errors[1]), **metrics}
        for target, errors in zip(measured, sums["errors"], strict=True)
        if (metrics := error_metrics(errors))
    ]
    outcome = Outcome(tables={"measured_assays": errors_table} if errors_table else {})
    if not areas:
        return outcome
    forest = ForestPlot("Shared assays", "AUROC", list(areas), list(areas.values()))
    rocs = Curves("ROC", "False positive rate", "True positive rate", curves, diagonal=True)
    plots: dict[str, Plot] = {"assay_auroc": forest, "roc": rocs}
    return Outcome(tables={"assays": table}, plots=plots) | outcome
