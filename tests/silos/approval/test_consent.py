"""What no test or noise covers runs only once the operator has accepted its risk."""

import json
import tomllib

import pytest
from consortium import study_of
from operators import Operator
from sites import study_text

from cosilo.core.errors import CosiloError
from cosilo.core.settings import validate
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.risks import risks
from cosilo.learning.method.study import Study
from cosilo.silos import messages as m
from cosilo.silos.approval.approvals import proposal_id
from cosilo.silos.approval.policy import allowed_plan
from cosilo.silos.records.ledger import Ledger
from cosilo.studies import load_study

BOUNDS = "bounds = { age = [0, 110], dose = [0, 20] }"
PRIVATE = f"[privacy]\nepsilon = 1.0\ndelta = 1e-6\n{BOUNDS}"
TREES = study_text("s", model='kind = "trees"')
AIMED = 'kind = "logistic"\ninitial = { age = 50 }'
WAIVED = study_text("s", top='waive = "One corrected value."')
CUSTOM = """name = "s"\ntable = "patients"\n[model]\nkind = "custom"\npackage = "absent:X"\n"""


def study(text):
    return validate(Study, tomllib.loads(text), "study.toml")


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (TREES, ["one patient", "nor remembered"]),
        (study_text("s", model='kind = "mlp"'), ["memorise"]),
        (WAIVED, ["One corrected value.", "who differ from an earlier run"]),
        (study_text("s", 'strategy = "fedavg"', AIMED), ["aimed at single patients"]),
    ],
    ids=["trees", "network", "waiver", "initial"],
)
def test_only_the_flag_accepts_a_risk(tmp_path, text, told):
    operator = Operator(tmp_path)
    operator.approve_in_advance()
    assert operator.hears(study_text("plain")) is True
    assert operator.hears(text) is False
    for shown in (
        operator.types("approve", "s", "--yes"),
        operator.types("approve", "s", answer="y"),
    ):
        assert "Nothing was approved" in shown
        assert all(words in " ".join(shown.split()) for words in told)
    request = m.Open(
        run="r", session="x", proposal=operator.proposal(text), min_silos=3, min_cell=5
    )
    assert "--accept-risk" in operator.agent.answer(request, b"")[0].reason
    assert "Approved s" in operator.types("approve", "s", "--yes", "--accept-risk")
    assert operator.hears(text) is True


def test_the_flag_is_harmless_without_a_risk(tmp_path):
    operator = Operator(tmp_path)
    operator.hears(text := study_text("s"))
    assert "Risk" not in operator.types("approve", "s", "--yes", "--accept-risk")
    assert operator.hears(text) is True


def test_a_rehearsal_needs_no_consent(tmp_path):
    assert Operator(tmp_path, rehearsal=True).hears(TREES) is True


@pytest.mark.parametrize(
    ("text", "holds"), [(study_text("s"), True), (TREES, False)], ids=["fit", "trees"]
)
def test_an_approval_of_the_first_release_accepted_no_risk(tmp_path, text, holds):
    operator = Operator(tmp_path)
    operator.hears(text)
    old = {"format": 1, "approved": True, "expires": 4e9, "runs": None, "since": 1.0}
    id = proposal_id(operator.proposal(text))
    (operator.config.home / "studies" / f"{id}.decision.json").write_text(json.dumps(old))
    assert operator.hears(text) is holds
    assert ("did not accept the risk" in operator.types("studies")) is not holds


@pytest.mark.parametrize("kind", ["linear", "logistic", "poisson", "trees", "mlp"])
def test_a_risk_is_whatever_the_leverage_test_does_not_cover(kind):
    plain = study(study_text("s", model=f'kind = "{kind}"'))
    assert bool(risks(plain)) is not method_for(plain.parts()["s"]).leverage_tested


def test_noise_covers_a_network_but_no_package():
    assert not risks(study(study_text("s", model='kind = "mlp"', more=PRIVATE)))
    assert list(risks(study(CUSTOM))) == list(risks(study(CUSTOM + PRIVATE))) == ["custom"]


@pytest.mark.parametrize(
    "text", [WAIVED + PRIVATE, 'waive = "x"\n' + TREES], ids=["noise", "trees"]
)
def test_a_waiver_with_nothing_to_waive_is_an_error(tmp_path, text):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(CosiloError, match="waive has no effect"):
        load_study(tmp_path / "study.toml")


@pytest.mark.parametrize(
    ("epsilon", "delta", "policy", "words"),
    [
        (10, 1e-5, "", None),
        (1000, 1e-6, "", "at most 10 for a run, and this study's is 1000"),
        (10, 0.1, "", "when measured at delta 1e-05"),
        (1, 0.01, "", None),
        (20, 1e-6, "max_epsilon = 20", None),
        (2, 1e-6, "max_epsilon = 1", "max_epsilon"),
    ],
)
def test_a_policy_has_a_greatest_epsilon(tmp_path, epsilon, delta, policy, words):
    cost = f"[privacy]\nepsilon = {epsilon}\ndelta = {delta}\n{BOUNDS}"
    answer = Operator(tmp_path, f"[policy]\n{policy}").hears(study_text("s", more=cost))
    assert answer is False if words is None else words in answer


def test_one_approval_does_not_let_repeats_average_the_noise_away(tmp_path):
    operator = Operator(tmp_path)
    privacy = "[privacy]\nepsilon = 6\ndelta = 1e-5\nbounds = { age = [20, 100] }"
    text = study_text("s", features='[features]\nage = "number"\n', more=privacy)
    operator.hears(text)
    operator.types("approve", "s", "--yes")
    ledger = Ledger(operator.config, "patients")
    releases = allowed_plan(operator.config, study_of(text), 3).releases()
    for run in ("run0", "run1"):  # Gaussian noise composes to an epsilon of 9.2, and then of 11.8
        assert operator.is_asked(text, run) is None
        ledger.charge(run, "s", releases)
    assert "past an epsilon of 10 together" in operator.is_asked(text, "run2")
    assert "runs so far have cost epsilon 9." in " ".join(
        operator.types("approve", "s", "--yes").split()
    )
    assert operator.is_asked(text, "run3") is None
