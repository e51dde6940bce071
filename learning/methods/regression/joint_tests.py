"""Wald tests that several coefficients are all zero.

Harrell, "Regression Modeling Strategies" (2nd ed., 2015), sections 2.6 and 9.3.
"""

from collections import defaultdict

import numpy as np

from ...method.outcome import Cell, Table
from .inference import Coefficients


def joint_test(found: Coefficients, term: str, places: list[int]) -> dict[str, Cell]:
    """Where intervals use Student's t, the p-value is that of F, so that the two agree."""
    from scipy import special

    assert found.covariance is not None
    block, df = found.covariance[np.ix_(places, places)], len(places)
    errors = np.sqrt(np.diag(block))
    if not errors.all():  # a perfect fit
        return {"term": term, "chi2": None, "df": df, "p_value": None}
    z = found.values[places] / errors
    chi2 = float(z @ np.linalg.lstsq(block / np.outer(errors, errors), z, rcond=None)[0])
    freedom = found.freedom
    p = special.chdtrc(df, chi2) if freedom is None else special.fdtrc(df, freedom, chi2 / df)
    return {"term": term, "chi2": chi2, "df": df, "p_value": float(p)}


def joint_tests(found: Coefficients) -> Table:
    """Of each feature and interaction, each spline's bends, and all that a feature is in."""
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
