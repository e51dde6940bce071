"""A measurement that may be only a bound, as in `<5` or `>= 10`."""

import polars as pl

from ...core.arrays import Array

_BOUND = r"^([<>]=?|[≤≥])\s*([-+.,0-9].*)$"


def parted(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Whether the truth is below (-1) or above (1) each bound, and the cells less their signs."""
    sign, numeral = (text.str.extract(_BOUND, group) for group in (1, 2))
    return sign.str.contains("[>≥]").cast(pl.Int8) * 2 - 1, numeral.fill_null(text)


def written(sides: pl.Series, values: pl.Series) -> pl.Series:
    """Bounds and exact values as the text that a frame holds, such as "<5.0" or "6.3"."""
    signs = sides.replace_strict({-1: "<", 1: ">"}, default="", return_dtype=pl.String)
    return signs + values.cast(pl.String)


def sides_and_values(cells: pl.Series) -> tuple[Array, Array]:
    """The inverse of `written`. A side is 0 for an exact value, and a missing value is NaN."""
    sides, numerals = parted(cells)
    return sides.fill_null(0).to_numpy(), numerals.cast(pl.Float64).to_numpy()
