"""Wald tests that several coefficients are all zero.

Harrell, "Regression Modeling Strategies" (2nd ed., 2015), sections 2.6 and 9.3.
"""

from collections import defaultdict

import numpy as np

from ....core.results import Cell, Table
from ...imputation.rubin import chi2_test, joint_degrees
from .degrees_of_freedom import ratios
from .inference import Coefficients


def joint_test(found: Coefficients, term: str, places: list[int]) -> dict[str, Cell]:
    assert found.covariance is not None
    within = found.covariance if found.between is None else found.covariance - found.between
    block, df = within[np.ix_(places, places)], len(places)
    errors = np.sqrt(np.maximum(np.diag(block), 0))
    if not errors.all():  # a perfect fit
        return {"term": term, "chi2": None, "df": df, "p_value": None}
    z, chosen = found.values[places] / errors, np.equal.outer(places, range(len(within))) * 1.0
    chi2 = float(z @ np.linalg.lstsq(block / np.outer(errors, errors), z, rcond=None)[0])
    rise = 0.0 if found.between is None else float(ratios(chosen, found.between, within).mean())
    freedom = joint_degrees(rise, df, found.imputations, found.freedom.joint(chosen))
    return {"term": term} | chi2_test(chi2 / (1 + rise), df, freedom)


def joint_tests(found: Coefficients) -> Table:
    """Tests each feature and interaction, each spline's bends, and all that a feature is in."""
    own, whole = defaultdict(list), defaultdict(list)
    for place, term in enumerate(found.terms):
        own[term.features].append(place)
        for feature in term.features:
            whole[feature].append(place)
    tests = []
    for features, places in own.items():
        name = ":".join(features)
        sets = {name: places, f"{name}, non-linear": [i for i in places if found.terms[i].curved]}
        if len(features) == 1 and whole[name] != places:
            sets[f"{name}, with its interactions"] = whole[name]
        tests += [joint_test(found, *named) for named in sets.items() if features and named[1]]
    return tests
