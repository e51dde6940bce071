"""Degrees of freedom of Student's t, for combinations of coefficients. They may be infinite.

With random sites they are Satterthwaite's (1946), for the error in the sites' variance alone: see
Giesbrecht and Burns (Biometrics, 1985). Where sites are alike in size, they are the number of
sites less the terms that vary only between them.
"""

from dataclasses import dataclass

import numpy as np

from ...method import Array, Arrays

_COVARIANCE, _SPREAD, _BIAS = "_sites.covariance", "_sites.spread", "_sites.bias"


def of_sites(hessian: Array, once: Array, twice: Array, squares: float, biased: bool) -> Arrays:
    """What a model must hold for its `Freedom`.

    A site's mean terms c have the precision p. `once` is the sum of p² cc', `twice` of p³ cc', and
    `squares` of p². An estimate of the variance is `biased` downwards unless it is REML's.
    """
    covariance = np.linalg.inv(hessian)
    turned = covariance @ once
    information = (squares - 2 * np.sum(covariance * twice) + np.sum(turned * turned.T)) / 2
    deviation = np.sqrt(2 * max(information, 1e-6 * squares))
    return {
        _COVARIANCE: covariance,
        _SPREAD: turned @ covariance / deviation,
        _BIAS: np.array(biased * np.trace(turned) / deviation),
    }


def variances(contrasts: Array, covariance: Array) -> Array:
    return np.asarray((contrasts @ covariance * contrasts).sum(axis=1))


def ratios(contrasts: Array, over: Array, under: Array) -> Array:
    """The ratios of two covariances of some contrasts, in each of their principal directions."""
    over, under = (contrasts @ matrix @ contrasts.T for matrix in (over, under))
    sizes = np.outer(size := np.sqrt(np.diag(under)), size)
    return np.linalg.eigvals(np.linalg.lstsq(under / sizes, over / sizes, rcond=None)[0]).real


@dataclass(frozen=True)
class Freedom:
    rows: float = np.inf  # what the rows or patients allow
    # With random sites: a contrast's `spread` over its `covariance` is 1 / sqrt(df).
    sites: tuple[Array, Array] | None = None
    bias: float = 0.0  # times that ratio, the share by which its variance is too small

    @classmethod
    def of(cls, rows: int | None, model: Arrays, transform: Array) -> "Freedom":
        """Those of a fitted model. `transform` turns its weights into coefficients."""
        if _SPREAD not in model:
            return cls(rows or np.inf)
        spread, covariance = (transform @ model[n] @ transform.T for n in (_SPREAD, _COVARIANCE))
        return cls(rows or np.inf, (spread, covariance), float(model[_BIAS]))

    def _degrees(self, shares: Array) -> Array:
        """Degrees of freedom, lowered until a 95% interval is wide enough for any bias.

        They have two digits, since more would tell of the sites' own means.
        """
        from scipy import special

        shares = np.clip(shares, 1e-4, 1)
        width = special.stdtrit(shares**-2, 0.975) * np.sqrt(1 + self.bias * shares)
        degrees = np.maximum(special.stdtridf(0.975, width), 1)
        return np.minimum([float(f"{value:.2g}") for value in degrees], self.rows)

    def each(self, contrasts: Array) -> Array:
        """The degrees of freedom of each contrast, which is a row of weights on coefficients."""
        if self.sites is None:
            return np.full(len(contrasts), self.rows)
        spread, whole = (variances(contrasts, matrix) for matrix in self.sites)
        return self._degrees(spread / np.where(whole > 0, whole, 1))

    def joint(self, contrasts: Array) -> float:
        """The denominator's degrees of freedom, in an F test that all the contrasts are zero."""
        if self.sites is None:
            return self.rows
        shares = ratios(contrasts, *self.sites)
        return float(self._degrees(np.sqrt([np.mean(shares**2)]))[0])
