"""Fixed point and masks, against exact arithmetic."""

import io
import itertools
import math
import os
import weakref
from fractions import Fraction

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from cosilo.flows.hub.mailbox import RunningTotal
from cosilo.privacy import fixed_point, masks, shamir
from cosilo.privacy.fixed_point import UselessTotal
from cosilo.privacy.identity import Identity, Violation
from cosilo.privacy.ring import Words
from cosilo.privacy.session import Session

_SESSIONS = {}


def sessions_of(count):
    if count not in _SESSIONS:
        identities = {f"silo{i:03}": Identity(os.urandom(32)) for i in range(count)}
        members = {name: identity.public for name, identity in identities.items()}
        sessions = [Session(name, own, members, "run") for name, own in identities.items()]
        for session in sessions:
            session.join({other.name: other.offer for other in sessions})
        _SESSIONS[count] = sessions, iter(range(10**9))
    return _SESSIONS[count]


def uploads_of(contributions, exponents=(), shown=None):
    sessions, serials = sessions_of(len(contributions))
    names, serial, uploads = [session.name for session in sessions], next(serials), []
    for i, (session, arrays) in enumerate(zip(sessions, contributions, strict=True)):
        words = fixed_point.encode(arrays, len(names), list(exponents))
        session.mask(words, serial, names, shown[i] if shown else "state")
        uploads.append(b"".join(words.buffers()))
    return words.layout, uploads


def added(layout, uploads):
    total = Words(layout)
    for upload in uploads:
        total.add([io.BytesIO(upload).readinto])
    return total


def masked_sum(contributions):
    exponents = []
    if fixed_point.magnitudes(contributions[0]):
        bounds = masked_sum([fixed_point.magnitudes(arrays) for arrays in contributions])
        exponents = fixed_point.exponents_for(bounds, len(contributions))
    return fixed_point.decode(added(*uploads_of(contributions, exponents)), exponents)


def error_of_mean(rows, updates):
    """Relative to the largest update."""
    total = masked_sum(
        [{"change": n * u, "rows": np.array(n)} for n, u in zip(rows, updates, strict=True)]
    )
    plain = np.average(np.array(updates, np.float64), axis=0, weights=rows)
    return np.abs(total["change"] / int(total["rows"]) - plain).max() / np.abs(updates).max()


@settings(max_examples=60)
@given(
    silos=st.sampled_from([3, 4, 7, 20, 21, 50, 100]),
    seed=st.integers(0, 2**32),
    size=st.floats(-6, 9),
    spread=st.sampled_from([0, 3, 15]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_the_masked_mean_is_the_plain_mean(silos, seed, size, spread, dtype):
    rng = np.random.default_rng(seed)
    rows = [int(10**power) for power in rng.uniform(0, 7, silos)]
    sizes = np.clip(size + rng.uniform(-spread, spread, silos), -6, 9)
    updates = [(10**power * rng.uniform(-1, 1, 200)).astype(dtype) for power in sizes]
    assert error_of_mean(rows, updates) <= (1e-6 if silos <= 20 else 1e-5)


@pytest.mark.parametrize(
    ("rows", "scale"),
    [
        ([100, 110, 120, 130], 1),
        ([2, 3, 2, 3], 1),
        ([300, 5000, 40_000, 100_000], 1),
        ([100, 110, 120, 130], 100),
        ([1] * 20, 1e-6),
        ([10**7] * 100, 1e9),
    ],
)
def test_cases_that_break_a_fixed_clipping_range(rows, scale):
    rng = np.random.default_rng(0)
    updates = [rng.uniform(-scale, scale, 5000).astype(np.float32) for _ in rows]
    assert error_of_mean(rows, updates) <= (1e-6 if len(rows) <= 20 else 1e-5)


def test_silos_that_all_sit_at_the_bound_do_not_wrap_around():
    for value in (1.0, -1.0, 2.0**40, 3e-30):
        total = masked_sum([{"x": np.full(3, value, np.float32)}] * 4)
        assert total["x"] == pytest.approx(4 * value, rel=1e-6)


@given(st.lists(st.floats(-1e45, 1e45), min_size=3, max_size=3))
def test_statistics_keep_float64_accuracy_at_any_magnitude(values):
    total = masked_sum([{"x": np.array(value)} for value in values])
    exact = float(sum(map(Fraction, values)))
    assert math.isclose(total["x"], exact, rel_tol=1e-15, abs_tol=1e-47)


def test_integers_are_exact_and_shapes_are_kept():
    arrays = {
        "long": np.array([[2**60, -(2**60) + 1]]),
        "short": np.array([-(2**28), 7], np.int32),
        "empty": np.zeros((0, 3)),
    }
    total = masked_sum([arrays] * 3)
    for name, array in arrays.items():
        np.testing.assert_array_equal(total[name], 3 * array, strict=True)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
def test_a_value_that_is_not_finite_voids_the_sum(bad):
    with pytest.raises(UselessTotal, match="not finite"):
        masked_sum([{"x": np.array([1.0, value])} for value in (1.0, bad, 2.0)])


def test_a_silo_that_does_not_fit_sends_random_words_rather_than_zeros():
    contributions = [{"x": np.full(4000, value, np.float32)} for value in (1, 1, 1e6)]
    total = added(*uploads_of(contributions, [20]))
    assert stats.kstest(total.short / 2**32, "uniform").pvalue > 1e-6
    with pytest.raises(UselessTotal, match="did not fit"):
        fixed_point.decode(total, [20])


def test_an_upload_of_zeros_is_uniform_in_every_part():
    zeros = {"a": np.zeros(5000), "b": np.zeros(20_000, np.int64), "c": np.zeros(50_000, "f4")}
    _, uploads = uploads_of([zeros] * 3, [0])
    for upload in uploads:
        octets = np.frombuffer(upload, np.uint8)
        for part in (octets[:200_000], octets[200_000:-200_000], octets[-200_000:]):
            for lane in part.reshape(-1, 4).T:
                assert stats.chisquare(np.bincount(lane, minlength=256)).pvalue > 1e-7


def test_masks_do_not_cancel_if_one_silo_was_shown_another_state():
    total = added(*uploads_of([{"x": np.ones(3)}] * 3, shown=["a", "a", "b"]))
    with pytest.raises(UselessTotal, match="did not cancel"):
        fixed_point.decode(total, [])


def test_no_mask_is_used_twice():
    sessions, serials = sessions_of(3)
    names, serial = [session.name for session in sessions], next(serials)
    sessions[0].mask(Words(()), serial, names, "state")
    with pytest.raises(Violation, match="already used"):
        sessions[0].mask(Words(()), serial, names, "state")
    assert uploads_of([{"x": np.ones(3)}] * 3) != uploads_of([{"x": np.ones(3)}] * 3)


@given(secret=st.binary(min_size=32, max_size=32), data=st.data())
def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret, data):
    holders = data.draw(st.integers(3, 30))
    threshold = data.draw(st.integers(2, holders))
    shares = shamir.split(secret, threshold, holders)
    chosen = data.draw(st.permutations(range(holders)))[:threshold]
    assert shamir.combine({i: shares[i] for i in chosen}) == secret
    assert shamir.combine({i: shares[i] for i in chosen[1:]}) != secret


@pytest.mark.parametrize("seed", range(5))
def test_an_upload_that_is_cut_and_sent_again_counts_once(seed):
    rng, (sessions, serials) = np.random.default_rng(seed), sessions_of(3)
    names, serial, total, plain = [s.name for s in sessions], next(serials), RunningTotal(), []
    for session in sessions:
        kinds = {"float64": 9000, "int64": 7, "int32": 70_000, "int16": 5, "int8": 150_001}
        plain.append({k: rng.integers(-40, 40, size).astype(k) for k, size in kinds.items()})
        words = fixed_point.encode(plain[-1], 3, [])
        session.mask(words, serial, names, "state")
        assert total.fits(words.layout)
        for blocks in (*rng.integers(1, 7, 2), None):  # two are cut short
            assert session.name not in total.included
            sent = b"".join(itertools.islice(words.buffers(), blocks))
            cuts = [0, *np.sort(rng.integers(0, len(sent), 9)), len(sent)]
            for start, end in itertools.pairwise(cuts):
                total.add(session.name, start, sent[start:end])
        assert len(set(sent[-1000:])) > 200  # masked to its end, where 80 values would show
    assert total.included == names
    for name, found in fixed_point.decode(total.words, []).items():
        assert (found == sum(arrays[name] for arrays in plain)).all()


def test_masked_words_are_freed_at_once():
    sessions, serials = sessions_of(3)
    sessions[0].mask(words := Words(()), next(serials), [s.name for s in sessions], "state")
    alive = weakref.ref(words)
    del words
    assert alive() is None


def test_a_mask_is_aes_256_in_counter_mode_however_it_is_cut():
    stream, got = masks.mask(b"secret", "sum"), memoryview(bytearray(100_000))
    for start, end in itertools.pairwise([0, 1, 24, 4099, 100_000]):
        stream(got[start:end])
    counters = b"".join((2 + i).to_bytes(16, "big") for i in range(100_000 // 16))
    aes = Cipher(algorithms.AES256(masks.derive(b"secret", "mask sum")), modes.ECB())
    assert got == aes.encryptor().update(counters)
