import numpy as np
import pytest

from cosilo.privacy import noise


@pytest.fixture(autouse=True)
def repeatable_noise(monkeypatch):
    """The product has no way to seed its noise, so tests replace the operating system's bytes."""
    monkeypatch.setattr(noise, "urandom", np.random.default_rng(0).bytes)
