"""`bits`: small uploads and broadcasts that lose nothing in the end."""

import io

import numpy as np
import pytest
from drift import PARAMETERS, SWINGS, change
from federation import fit, method_of, recorded, rows_of
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from cosilo.core.errors import CosiloError
from cosilo.learning.training.compression import UNITS, Compression
from cosilo.learning.training.strategies import STRATEGIES
from cosilo.privacy import fixed_point

ROWS = 10, 20, 70


def drift(training):
    model = 'model = { kind = "custom", package = "drift:Drift" }'
    method = method_of(f"{model}\n[training]\nrounds = {len(SWINGS)}\n{training}")
    return recorded(method, rows_of(method, [{"x": range(rows)} for rows in ROWS]))


@pytest.mark.parametrize(("bits", "rounding"), [(8, 0.06), (16, 0.001)])
def test_what_is_clipped_or_rounded_arrives_later(bits, rounding):
    result, made = drift(f"bits = {bits}")
    steps = range(len(SWINGS))
    by_hand = sum(n * change(n, i).astype(float) for n in ROWS for i in steps) / sum(ROWS)
    for part in (slice(4096), slice(4096, None)):
        error = np.abs(result.model["weights"] - by_hand)[part].max()
        assert error < 1e-6 * np.abs(by_hand[part]).max()
    uploads = [each.given[0]["change"] for each in made[-len(SWINGS) :]]
    assert [8 * upload.nbytes // PARAMETERS for upload in uploads] == [32, *[bits] * 4, 32]
    second = sum(n * change(n, i) for n in ROWS for i in (0, 1)) / sum(ROWS)
    missed = (made[-4].state["weights"] - second)[4096:]
    assert missed.std() < rounding * second[4096:].std()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_ends_near_its_own_result(strategy, monkeypatch):
    monkeypatch.setattr("drift.SWINGS", [1] * len(SWINGS))
    narrow, full = (drift(f'strategy = "{strategy}"\nbits = {b}')[0].model for b in (8, 32))
    assert (narrow["weights"] - full["weights"]).std() < 0.1 * full["weights"].std()


@seed(0)
@settings(max_examples=20, deadline=None)
@given(st.sampled_from([8, 16]), st.integers(2, 42), st.floats(-8, 8), st.integers(1, 9000))
def test_a_sum_of_narrow_words_never_wraps_around(bits, silos, power, size):
    values = np.float32(10**power) * np.random.default_rng(size).standard_cauchy(size).astype("f4")
    state, local = {UNITS: np.ones(3, np.float32)}, {}
    digits = Compression(bits, silos).upload(state, values.copy(), local)["change"]
    assert digits + local["owed"] == pytest.approx(values, rel=1e-6)
    sent, total = (fixed_point.encode({"x": digits * k}, silos, []) for k in (1, 0))
    for _ in range(silos):
        total.add([io.BytesIO(b"".join(sent.buffers())).readinto])
    assert (fixed_point.decode(total, [])["x"] == digits.astype(int) * silos).all()


def on_digits(rows_by_silo, training):
    x, y = load_digits(return_X_y=True)
    table = {f"p{i}": x[:, i] for i in range(18, 46, 2) if i != 32} | {"y": y}
    sites = [{name: cells[rows] for name, cells in table.items()} for rows in rows_by_silo]
    study = "".join(f'features.{name} = "number"\n' for name in table if name != "y")
    study += f'features.y = {list(range(10))}\nmodel = {{ kind = "mlp", target = "y" }}\n'
    return fit(f"{study}[training]\n{training}", sites)[2].metrics


def test_a_network_is_as_accurate_with_8_bits():
    silos = [slice(i, None, 4) for i in range(4)]
    narrow, full = (on_digits(silos, f"bits = {b}") for b in (8, 32))
    assert narrow["train_accuracy"] == pytest.approx(full["train_accuracy"], abs=0.005)


def test_a_large_silo_is_not_clipped_to_the_scale_of_a_sample_of_small_ones():
    silos = np.split(np.random.default_rng(0).permutation(1797), [1100, *range(1400, 1790, 22)])
    narrow, full = (on_digits(silos, f"bits = {b}\nsample = 0.2") for b in (16, 32))
    assert narrow["train_loss"] == pytest.approx(full["train_loss"], abs=0.005)


@pytest.mark.parametrize(("sample", "bits"), [(None, 16), (0.2, 32)])
def test_a_large_model_has_16_bits_by_default_unless_silos_are_sampled(sample, bits):
    change, state = np.ones(100_000, np.float32), {UNITS: np.ones(25, np.float32)}
    assert 8 * Compression(None, 4, sample).upload(state, change, {})["change"].itemsize == bits


def test_too_many_silos_for_8_bits_and_a_kind_that_has_no_use_for_them():
    with pytest.raises(CosiloError, match="too few for the sum of 43 silos"):
        Compression(8, 43)
    linear = 'features.x = "number"\nmodel = { kind = "linear", target = "y" }\n'
    with pytest.raises(CosiloError, match=r"\[training\] bits"):
        method_of(f'{linear}training = {{ strategy = "fedavg", bits = 8 }}')
