"""The predictions of a regression, in ONNX."""

from typing import Any

import numpy as np

from ...core.arrays import Arrays
from ...learning.methods.regression.cox import Cox
from ...learning.methods.regression.families import Binomial, PoissonFamily
from ...learning.methods.regression.fixed_sites import BASELINE
from ...learning.methods.regression.glm import Glm
from ...learning.methods.regression.ordinal import Ordinal
from .graph import Graph
from .inputs import Inputs

Predictions = dict[str, str]  # each output's value; "chances" has a column for each class


def _glm(op: Graph, inputs: Inputs, method: Glm[Any], model: Arrays, eta: str) -> Predictions:
    shift = model["weights"][: method.intercepts].sum() + model.get(BASELINE, 0.0)
    eta = op("Mul", op("Add", eta, shift), model.get("target_scale", 1.0))
    eta = op("Add", eta, model.get("target_center", 0.0))
    if offset := getattr(method.options, "offset", None):
        eta = op("Add", eta, inputs.values[offset])
    if exposure := getattr(method.options, "exposure", None):
        eta = op("Add", eta, op("Log", op("Max", inputs.values[exposure], 1e-300)))
    link = {Binomial: "Sigmoid", PoissonFamily: "Exp"}.get(type(method.family), "Identity")
    return {"prediction": op(link, eta)}


def _ordinal(op: Graph, method: Ordinal, model: Arrays, eta: str) -> Predictions:
    thresholds, each = model["weights"][: method.intercepts], np.eye(method.intercepts + 1)
    below = op("Sigmoid", op("Sub", thresholds, op.column(eta)))
    return {"chances": op("Add", op("MatMul", below, -np.diff(each, axis=0)), each[-1])}


def _cox(op: Graph, inputs: Inputs, method: Cox, model: Arrays, eta: str) -> Predictions:
    """Risks under competing events are an integral, which is left to `cosilo predict`."""
    origin = np.sum(model.get("center", 0.0) * method.estimates(model))
    found, stratum = {"prediction": op("Add", eta, origin)}, op.constant([0])
    for column in method.strata.columns:
        stratum = op("Add", op("Mul", stratum, len(column.levels)), inputs.values[column.name])
    for place, time in enumerate(() if method.options.competing else method.options.risk_at):
        steps = model[BASELINE][:, 0, : place + 1]
        hazards = np.where(steps[:, -1] >= 0, np.maximum(steps, 0).sum(axis=1), np.nan)
        own = op("Mul", op("Gather", -hazards, op("Max", stratum, 0)), op("Exp", eta))
        found[f"risk_{time:.15g}"] = op("Sub", 1.0, op("Exp", own))
    return found


def regression(op: Graph, inputs: Inputs, method: Any, model: Arrays) -> Predictions:
    eta = op("MatMul", inputs.terms(method.design), model["weights"][method.intercepts :])
    if isinstance(method, Ordinal):
        return _ordinal(op, method, model, eta)
    if isinstance(method, Cox):
        return _cox(op, inputs, method, model, eta)
    return _glm(op, inputs, method, model, eta)
