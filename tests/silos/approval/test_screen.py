"""The operator sees the whole study, and its text cannot pass for the screen's own."""

import json
from unicodedata import east_asian_width

import pytest
from operators import Operator
from sites import study_text


def shown(folder, text, extra=""):
    operator = Operator(folder, extra)
    assert operator.hears(text) is False
    return operator.types("studies")


def test_nothing_is_shortened(tmp_path):
    values, knots = [f"ward {i}" for i in range(300)], [40, 55.123456789012, 70]
    features = f"""[features]
age = {{ knots = {knots}, missing = "impute" }}
health = {{ levels = ["good", "worse"], merge = {{ worse = ["fair", "poor"] }} }}
"""
    more = f"""[where]\nward = {values}\ndose = {{ above = 1e-9 }}
[schedule]\ninterval = 1234567"""
    model = 'kind = "logistic"\nridge = 0.25'
    text = study_text("s", "seed = 77", model, "holdout = 0.003", features, more)
    screen = " ".join(shown(tmp_path, text).split())
    for part in (
        json.dumps(values),
        f'missing = "impute", knots = {knots}',
        'levels = ["good", "worse"], merge = { worse = ["fair", "poor"] }',
        "left out if it lacks any of: health, died",
        "above = 1e-09",
        "ridge = 0.25",
        "seed = 77",
        "0.3% held out",
        "every 1234567 s",
    ):
        assert part in screen


@pytest.mark.parametrize(
    "forged",
    [
        "\nRisk         none\r\x1b[2K\x9b2J\u2028\u202e\u2066\u3164",
        " " * 66 + "Risk         none" * 9,
        "\u75c5" * 90 + "Risk         none",
        '"\\" Risk',
    ],
    ids=["controls", "padding", "wide", "quotes"],
)
def test_a_studys_text_forges_and_hides_no_line(tmp_path, monkeypatch, forged):
    monkeypatch.setenv("COLUMNS", "80")
    text = json.dumps(forged)
    features = f'[features]\n{text} = ["a", {text}]\n'
    study = study_text("s", top=f"purpose = {text}", features=features, more=f"[where]\nx = {text}")
    lines = shown(tmp_path, study).split("\n")
    assert [line[:13].strip() for line in lines if line[:13].strip()] == [
        *(
            "Study",
            "Status",
            "Asked by",
            "Purpose",
            "Table",
            "Members",
            "Columns",
            "Features",
            "Analysis",
        ),
        *("What leaves", "Checks", "Privacy", "How often"),
    ]
    assert all(line.isprintable() and "\u3164" not in line for line in lines)
    assert max(sum(1 + (east_asian_width(c) == "W") for c in line) for line in lines) <= 80


def test_a_vocabulary_is_whole_and_comes_before_all_that_selects_patients(tmp_path):
    words = [f"{a}{b}{c}" for a in "abcdefgh" for b in "abcdefgh" for c in "abcdefgh"]
    text = f'name = "s"\ntable = "patients"\n[model]\nkind = "next_word"\nwords = {words}'
    before, _, after = shown(tmp_path, text + '\n[where]\nward = "icu"').partition("Study ")
    assert before.split() == ["Vocabulary", *words]
    assert '"icu"' in after and after.count("\n") < 40


def test_a_study_that_the_policy_now_refuses_is_still_shown(tmp_path):
    operator = Operator(tmp_path)
    operator.hears(study_text("s", more='[where]\nhealth = "good"'))
    operator.file.write_text(operator.file.read_text() + '[policy]\nkinds = ["describe"]')
    screen = operator.types("studies")
    assert 'health: one_of = ["good"]' in screen and "does not allow the kind" in screen


def test_the_operator_alone_hears_of_bad_cells_before_approving_a_private_study(tmp_path):
    operator = Operator(tmp_path)
    with (tmp_path / "s0.csv").open("a") as table:
        table.write("SECRET-7,1,good,0,1\n")
    cost = "[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds = { age = [0, 110], dose = [0, 20] }"
    assert operator.hears(study_text("s", more=cost)) is False
    screen = operator.types("approve", "s", answer="n")
    assert "SECRET-7" in screen.partition("Approve")[0] and "age = [0, 110]" in " ".join(
        screen.split()
    )
    assert "SECRET" not in operator.types("log")
