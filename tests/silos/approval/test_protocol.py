"""Studies within an approved protocol run at once, and nothing else does."""

import json
import tomllib

import polars as pl
import pytest
from consortium import Archives
from operators import Operator
from sites import patients, study_text

from cosilo.core.errors import CosiloError
from cosilo.learning.method.study import Study
from cosilo.learning.plan import Plan, agreement_for
from cosilo.silos import messages as m
from cosilo.silos.diagnosis import vital_signs
from cosilo.silos.run.reading import read_rows
from cosilo.studies import load_study

PROTOCOL = """[protocol]
name = "stroke"
columns = ["age", "dose", "health", "died"]
kinds = ["logistic", "linear", "trees"]
runs = 6
expires = 2200-01-01
filters = { health = ["good", "fair", "poor"], age = [{ below = 65 }, { min = 65 }] }
"""
AGE = '[features]\nage = "number"\n'
MERGED = '[features]\nhealth = { levels = ["good", "poor"], merge = { good = ["fair"] } }\n'


def within(name="first", where="", protocol=PROTOCOL, **changes):
    return study_text(name, more=f"[where]\n{where}\n{protocol}", **changes)


def approved(folder, text=None):
    operator = Operator(folder)
    assert operator.hears(text or within()) is False
    assert "every study of the protocol stroke" in operator.types("approve", "stroke", "--yes")
    return operator


@pytest.fixture
def operator(tmp_path):
    return approved(tmp_path)


def test_studies_within_it_run_at_once_and_are_listed_and_logged(operator):
    others = [
        within("second", features=AGE, model='kind = "linear"'),
        within("third", 'health = ["good", "poor"]\nage = { min = 65 }'),
        within("fourth", 'health = { none_of = ["fair"] }', top='silos = ["s0", "s1", "s2"]'),
    ]
    for i, text in enumerate(others):
        assert operator.hears(text) is True and operator.is_asked(text, f"run{i}") is None
    shown = " ".join(operator.types("studies").split())
    assert shown.count("Protocol stroke") == 1 and 'run run0 second: kind = "linear"' in shown
    log = json.loads(operator.types("log", "--json"))["entries"]
    logged = {e["name"]: e["analysis"] for e in log if e["event"] == "admitted an analysis"}
    assert list(logged) == ["second", "third", "fourth"]
    assert logged["third"]["where"]["age"] == {"min": 65}
    assert "protocol stroke" in operator.types("reject", "second")
    assert "withdrawn" in operator.hears(within("fifth"))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (within(model='kind = "poisson"'), "kind 'poisson'"),
        (within(features='[features]\nnoise = "number"\n'), "column 'noise'"),
        (within().replace('target = "died"', 'target = "noise"'), "column 'noise'"),
        (within(where="age = { min = 91.3 }"), "filter on 'age'"),
        (within(where="age = { min = 65, max = 66 }"), "filter on 'age'"),
        (within(where='health = ["good", "rare"]'), "filter on 'health'"),
        (within(where="dose = { known = true }"), "filter on 'dose'"),
        (within(where='health = "good"', features=MERGED), "filter on 'health'"),
    ],
    ids=range(8),
)
def test_what_is_outside_is_named_to_the_analyst_and_by_the_silo(operator, tmp_path, text, named):
    (file := tmp_path / "study.toml").write_text(text)
    with pytest.raises(CosiloError, match=f"{named}.*outside the protocol"):
        load_study(file)
    assert named in operator.hears(text) and named in operator.is_asked(text, "run")


@pytest.mark.parametrize(
    "text",
    [
        within(top="holdout = 0.2"),
        within(top='waive = "One corrected value."'),
        within(protocol=PROTOCOL.replace("runs = 6", "runs = 7")),
        within(protocol=""),
        within() + "[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds = {age=[0, 99], dose=[0, 9]}",
    ],
    ids=["holdout", "waiver", "limits", "none", "privacy"],
)
def test_a_change_to_what_is_bound_waits(operator, text):
    operator.types("approve", "stroke", "--yes", "--accept-risk")
    assert operator.hears(text) is False


def test_other_members_wait(operator):
    operator.members["s3"] = "ab" * 32
    assert operator.hears(within()) is False


def test_a_risky_kind_waits_until_its_risk_is_accepted_for_the_protocol(operator):
    assert operator.hears(within("forest", model='kind = "trees"')) is False
    assert "Nothing was approved" in operator.types("approve", "forest", "--yes")
    assert "histograms" in operator.types("approve", "first", "--yes", "--accept-risk")
    assert operator.hears(within("another", model='kind = "trees"')) is True


def test_approving_a_waiver_approves_no_other_study(tmp_path):
    operator = Operator(tmp_path)
    operator.hears(waived := within(top='waive = "One corrected value."'))
    operator.types("approve", "first", "--yes", "--accept-risk")
    assert (operator.hears(waived), operator.hears(within())) == (True, False)


def test_runs_are_counted_over_its_studies_and_approving_again_adds_none(operator):
    assert [operator.is_asked(within(f"s{i}"), f"run{i}") for i in range(6)] == [None] * 6
    operator.types("approve", "stroke", "--yes")
    assert "used up" in operator.is_asked(within(), "seventh")


def test_it_expires(tmp_path):
    text = within(protocol=PROTOCOL.replace("2200", "2020"))
    operator = Operator(tmp_path)
    operator.approve_in_advance()
    assert "expired" in operator.hears(text) and "expired" in operator.is_asked(text, "run")


def test_three_refusals_suspend_it_until_the_operator_looks(operator):
    undeclared = within(features='[features]\nhealth = ["good", "fair"]\n')
    assert "'health'" in operator.hears(undeclared, inspect=True)
    assert operator.is_asked(within("small"), "ended", clear=False) is None
    assert operator.is_asked(within("smaller"), "left-open", clear=False, end=False) is None
    assert operator.hears(within()) is True  # the last may yet pass
    assert "suspended" in operator.is_asked(within(), "next")
    operator.agent.answer(m.Close(run="left-open", finished=False), b"")
    assert "suspended" in operator.hears(within())
    assert [level for level, text in vital_signs(operator.config) if "suspended" in text][:1] == [1]
    shown = operator.types("approve", "stroke", "--yes")
    assert "suspended after 3" in shown and "Run ended did not pass" in shown
    assert not any("suspended" in text for _, text in vital_signs(operator.config))
    assert operator.is_asked(within(), "after") is None


def test_a_study_that_only_lacks_new_rows_suspends_nothing(operator):
    assert operator.is_asked(within(), "once") is None
    weekly = within("weekly") + '[schedule]\ncron = "0 2 * * 1"'
    assert [operator.is_asked(weekly, f"week{i}", clear=False) for i in range(5)] == [None] * 5


def test_every_analysis_has_the_cohort(tmp_path):
    operator, table = Operator(tmp_path), patients(0).with_row_index()
    table = table.with_columns(
        dose=pl.when(pl.col("index") % 20 > 0).then("dose"),
        health=pl.when(pl.col("index") % 33 > 0).then("health").otherwise(pl.lit("NA")),
    )
    table.write_csv(tmp_path / "s0.csv")
    cohort = table.filter(pl.col("age") >= 50, pl.col("health") != "NA").drop_nulls()
    protocol = PROTOCOL + 'known = ["dose", "health", "age"]\nwhere = { age = { min = 50 } }'

    def ages(**changes):
        study = Study.model_validate(tomllib.loads(within(protocol=protocol, **changes)))
        plan = Plan(study, agreement_for(study, 3, 3, 5))
        return read_rows(operator.config, plan)["first"].train["age"].to_list()

    assert ages() == ages(features=AGE) == cohort["age"].to_list()
    assert ages(where="age = { below = 65 }") == [age for age in cohort["age"] if age < 65]


def test_the_docs_example_loads(tmp_path, request):
    page = (request.config.rootpath / "docs" / "protocols.md").read_text()
    (file := tmp_path / "study.toml").write_text(page.split("```")[1].removeprefix("toml"))
    (analysis,) = load_study(file).parts().values()
    assert analysis.where["sex"].stated() == {"one_of": ["female"], "known": True}


def test_a_risk_that_came_after_the_operator_read_it_is_not_accepted_unread(operator):
    aimed = within(
        "aimed", training='strategy = "fedavg"', model='kind = "logistic"\ninitial.age = 9'
    )
    assert operator.hears(aimed) is False
    assert "Nothing was approved" in operator.types("approve", "stroke", "--yes", "--accept-risk")
    assert "Approved" in operator.types("approve", "stroke", "--yes", "--accept-risk")
    assert operator.hears(aimed) is True


def test_a_settled_cohort_spares_a_later_analysis_its_refusal(tmp_path):
    frames = {f"s{i}": patients(i) for i in range(3)}
    frames["s0"][7, "dose"] = None

    def rows(folder, protocol):
        silos = Archives(tmp_path / folder, frames)
        studies = within(protocol=protocol, features=AGE), within(protocol=protocol)
        return [silos.run(text).outcome.rows for text in studies]

    with pytest.raises(CosiloError, match="give away single patients"):
        rows("open", PROTOCOL)
    assert rows("settled", PROTOCOL + 'known = ["dose"]') == [599, 599]
