"""Shamir, "How to Share a Secret" (CACM 1979), for 32-byte secrets."""

import secrets
from collections.abc import Mapping
from functools import lru_cache

PRIME = 2**256 + 297
SHARE_BYTES = 33


def split(secret: bytes, threshold: int, holders: int) -> list[bytes]:
    """One share a holder. Any `threshold` of them give the secret, and fewer give nothing."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret))
    shares = []
    for x in range(1, holders + 1):
        y = 0
        for coefficient in coefficients:
            y = y * x + coefficient
        shares.append((y % PRIME).to_bytes(SHARE_BYTES))
    return shares


@lru_cache(maxsize=4)
def _lagrange_weights(points: tuple[int, ...]) -> list[int]:
    weights = []
    for x in points:
        above = below = 1
        for other in points:
            if other != x:
                above, below = above * other, below * (other - x)
        weights.append(above * pow(below, -1, PRIME) % PRIME)
    return weights


def combine(shares: Mapping[int, bytes]) -> bytes:
    """The secret, from shares keyed by their place in the list that `split` gave."""
    weights = _lagrange_weights(tuple(holder + 1 for holder in shares))
    value = sum(w * int.from_bytes(y) for w, y in zip(weights, shares.values(), strict=True))
    return (value % PRIME % 2**256).to_bytes(32)
