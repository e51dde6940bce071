import numpy as np
import pytest
from scipy import stats

from cosilo.privacy import noise
from cosilo.privacy.noise import Noise


@pytest.mark.parametrize("value", [0.0, 0.3333, -1e9 - 0.77])
def test_rounded_shares_add_up_to_an_unbiased_gaussian(value, monkeypatch):
    monkeypatch.setattr(noise, "urandom", np.random.default_rng(0).bytes)
    shares = Noise(3.0, shares=4)
    total = sum(shares.added(np.full(100_000, value)) for _ in range(4))
    errors = shares.read(total) - 4 * value
    assert total.dtype == np.int64
    assert abs(errors.mean()) < 0.04
    assert errors.std() == pytest.approx(3.0, rel=0.01)
    assert stats.kstest(errors, "norm", (0, 3.0)).statistic < 0.012  # half a grid step is 0.006


def test_no_seed_repeats_the_noise():
    def draw():
        np.random.seed(0)
        return Noise(1.0, 1).added(np.zeros(100))

    assert (draw() != draw()).any()


@pytest.mark.parametrize("byte", [b"\x00", b"\xff"])
def test_the_most_extreme_bits_give_finite_noise(byte, monkeypatch):
    monkeypatch.setattr(noise, "urandom", lambda size: byte * size)
    assert abs(noise.standard_normal(1)[0]) == pytest.approx(8.21, abs=0.01)
