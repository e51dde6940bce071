"""Hospitals upgrade on different days."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from operators import Operator
from sites import study_text

from cosilo.flows.run.members import compatible
from cosilo.learning.method.kinds import method_class
from cosilo.learning.method.study import Study
from cosilo.silos import messages as m
from cosilo.silos.approval import approvals

ROOT = Path(__file__).parents[3]
# As release 0.1.0 wrote them, one of each kind.
RELEASED = (ROOT / "tests" / "support" / "released_studies.jsonl").read_text().splitlines()
SENDS = """
import sys, tomllib
from cosilo.learning.method.study import Study
from cosilo.learning.model import Model
from cosilo.silos import messages as m
for text in sys.argv[1:]:
    study = Study.model_validate(tomllib.loads(text))
    print(study.model_dump_json())
    print(Model(*study.parts().values(), {}).to_bytes().hex())
print(m.frame(m.Close(run="r", finished=True)).hex())
"""


@pytest.mark.parametrize("stored", RELEASED, ids=lambda text: text.split('"kind":"')[1][:6])
def test_a_study_is_proposed_in_the_very_words_that_the_first_release_approved(stored):
    assert Study.model_validate_json(stored).model_dump_json() == stored


def test_a_release_with_more_optional_keys_sends_the_same_until_one_is_set(tmp_path, capsys):
    newer = tmp_path / "newer"
    leftovers = shutil.ignore_patterns("examples", "flows", "registry")
    shutil.copytree(ROOT / "cosilo", newer / "cosilo", ignore=leftovers)
    for file, lines in {
        "learning/method/study.py": ["    all_rows: bool", "    holdout: float", "    kind: str"],
        "learning/cells/columns.py": ["    knots: "],
        "silos/messages.py": ["    finished: bool"],
    }.items():
        text = (newer / "cosilo" / file).read_text()
        for line in lines:
            assert line in text
            text = text.replace(line, f"    novelty: int = 7\n{line}", 1)
        (newer / "cosilo" / file).write_text(text)
    plain, novel = study_text("s"), study_text("s", "novelty = 8")
    env = os.environ | {"PYTHONPATH": str(newer)}
    sent = subprocess.check_output([sys.executable, "-Pc", SENDS, plain, novel], env=env, text=True)
    *same, with_novelty, _, frame = sent.splitlines()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["", plain])
        exec(SENDS)
    assert [*same, frame] == capsys.readouterr().out.splitlines()

    operator = Operator(tmp_path)
    proposal = m.Proposal(study=with_novelty, members=operator.members)
    reason = operator.agent.answer(m.Propose(proposal=proposal), b"")[0].reason
    assert "too old for this study" in reason and "'novelty'" in reason


def test_a_changed_method_needs_the_same_version_everywhere_and_a_new_approval(
    tmp_path, monkeypatch, request
):
    operator, text, other = (
        Operator(tmp_path),
        study_text("s"),
        study_text("t", model='kind="linear"'),
    )
    for name, each in (("s", text), ("t", other)):
        operator.hears(each)
        operator.types("approve", name, "--yes")
    before = operator.agent.answer(m.Propose(proposal=operator.proposal(text)), b"")[0]
    study = Study.model_validate(tomllib.loads(text))
    assert compatible(tmp_path, study, {"s0": before}) == {"s0": before}

    monkeypatch.setattr(method_class("logistic"), "version", 99)
    approvals._versions_of.cache_clear()
    request.addfinalizer(approvals._versions_of.cache_clear)
    assert "The silo is too old" in compatible(tmp_path, study, {"s0": before})["s0"].reason
    assert (operator.hears(text), operator.hears(other)) == (False, True)
    assert "release of cosilo has changed" in operator.types("approve", "s", "--yes")
    assert operator.hears(text)
