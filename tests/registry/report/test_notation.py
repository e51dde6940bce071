import math

import numpy as np
import pytest
from federation import fit
from hypothesis import given
from hypothesis import strategies as st

from cosilo.learning.method.outcome import Outcome
from cosilo.registry.report.figures import illustrations
from cosilo.registry.report.notation import estimate, p_value
from cosilo.registry.report.plots import ratio_ticks
from cosilo.registry.report.results import printed_tables
from cosilo.registry.report.table_one import table_one


def test_p_values_are_never_zero_nor_rounded_up_to_the_usual_limit():
    given = [0, 9.7e-6, 0.001, 0.0123, 0.04996, 0.0504, 0.0996, 0.456, 0.996, None]
    right = ["<0.001", "<0.001", "0.001", "0.012", "0.0499", "0.050", "0.10", "0.46", ">0.99", ""]
    assert [*map(p_value, given)] == right


def test_an_interval_has_the_decimals_that_tell_its_ends_apart():
    assert estimate(1.00042, 1.00021, 1.00064, ratio=True) == "1.0004 (1.0002 to 1.0006)"
    assert estimate(0.3, 0.0004, 225.1, ratio=True) == "0.30 (0.00040 to 225.10)"
    assert estimate(3.4405, 2.4106, 4.4705) == "3.44 (2.41 to 4.47)"
    assert estimate(-0.001, -1500.2, 1500.2) == "0 (-1,500 to 1,500)"


@given(st.floats(-300, 300), st.floats(0, 300) | st.floats(0, 0.5))
def test_a_ratio_axis_has_ticks_on_both_sides_of_one(low, width):
    ticks = ratio_ticks(low := round(low, 6), low + round(width, 6))
    assert 0 < ticks[0] < 1 < ticks[-1] < math.inf and 1 in ticks and len(ticks) <= 9


def described(by_arm):
    """Table 1 of three silos, which share these counts of each stage in each arm."""
    pairs = [(a, s) for a, counts in by_arm.items() for s, n in enumerate(counts) for _ in range(n)]
    silos = [
        dict(zip(("arm", "stage"), map(list, zip(*pairs[i::3], strict=True)), strict=True))
        for i in range(3)
    ]
    study = f"""
        features = {{ arm = {list(by_arm)}, stage = [0, 1, 2] }}
        model = {{ kind = "describe", by = "arm" }}
    """
    return [row.cells for row in table_one(fit(study, silos)[2].tables["table_1"]).lines()]


def test_the_standardised_difference_of_a_category_is_yang_and_daltons():
    gap = 0.2, -0.1
    a, c, b = (0.5 * 0.5 + 0.3 * 0.7) / 2, (0.3 * 0.7 + 0.4 * 0.6) / 2, -(0.5 * 0.3 + 0.3 * 0.4) / 2
    right = ((c * gap[0] ** 2 - 2 * b * gap[0] * gap[1] + a * gap[1] ** 2) / (a * c - b * b)) ** 0.5
    assert described({"a": [50, 30, 20], "b": [30, 40, 30]})[0][-1] == f"{right:.2f}"


def test_nothing_is_worked_out_from_a_suppressed_cell():
    heading, common, *hidden = described({"a": [50, 30, 2], "b": [30, 40, 30]})
    assert heading[-1] == "" and common[1] == "50 (61.0%)"
    assert [row[1:3] for row in hidden] == [["suppressed"] * 2] * 2


def test_a_spline_is_a_curve_and_has_no_ratio():
    rng = np.random.default_rng(0)
    silos = [{"x": rng.normal(size=200), "y": rng.integers(0, 2, 200)} for _ in range(3)]
    study = 'features.x.knots = [-1, 0, 1]\nmodel = { kind = "logistic", target = "y" }'
    method, _, outcome = fit(study, silos)
    first = printed_tables(outcome.tables, outcome.metrics, method.analysis.features)[0]
    assert [row.cells[:2] for row in first.rows] == [["x", "see its curve"]]
    (curve,) = (f for f in illustrations(outcome, method.analysis.features) if not f.detail)
    assert curve.content.curves.ratio


@pytest.mark.parametrize("name", ["table_1", "coefficients", "effects", "groups", "tests"])
def test_a_custom_method_may_use_our_names_for_its_own_tables(name):
    outcome = Outcome(tables={name: [{"mine": "a", "size": 2}]})
    (table,) = printed_tables(outcome.tables, {}, {})
    assert table.rows[0].cells == ["a", "2"]


def test_with_delayed_entry_no_number_at_risk_is_made_up_for_time_zero():
    rng = np.random.default_rng(0)
    starts = [rng.uniform(1, 5, 100) for _ in range(3)]
    silos = [{"a": a, "t": a + rng.exponential(9, 100), "y": np.ones(100, int)} for a in starts]
    outcome = fit('model = { kind = "survival", time = "t", event = "y", entry = "a" }', silos)[2]
    (curve,) = illustrations(outcome, {}, delayed=True)
    (zero, none), *later = curve.content.at_risk["overall"].items()
    assert (zero, none) == (0, None) and len(later) > 2
    for time, rows in later:
        assert rows == sum(((s["a"] < time) & (time <= s["t"])).sum() for s in silos)
