"""A package's code at a silo: which version may run, and who sees its errors."""

import sys

import pytest
from imaging import install
from operators import Operator
from sites import study_text

from cosilo.silos.run.opening import Opening

SOURCE = "from softmax import Softmax\n\n\nclass Own(Softmax):\n    rounds = 2\n"
STUDY = study_text("s", model='kind = "recipe"\npackage = "bakery:Own"')
ALLOWED = '[policy]\npackages = ["bakery"]'


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    install(monkeypatch, tmp_path, "bakery", SOURCE)


def test_a_package_that_is_not_allowed_is_not_imported(tmp_path):
    assert "does not allow the package" in Operator(tmp_path).hears(STUDY)
    assert "bakery" not in sys.modules


def test_an_approval_binds_the_packages_source(tmp_path):
    operator = Operator(tmp_path, ALLOWED)
    assert operator.hears(STUDY) is False
    assert "runs the package bakery, source " in operator.types(
        "approve", "s", "--accept-risk", "--yes"
    )
    assert operator.hears(STUDY) is True
    (tmp_path / "bakery.py").write_text(SOURCE + "    batch_size = 1\n")
    assert "must restart" in operator.hears(STUDY)
    del sys.modules["bakery"]  # as a restart does
    assert operator.hears(STUDY) is False
    assert "Approval of this study is waiting" in operator.is_asked(STUDY, "run1")
    assert "another version of bakery" in operator.types("approve", "s", "--accept-risk", "--yes")
    assert operator.hears(STUDY) is True


def test_a_package_that_is_not_there_cannot_be_approved(tmp_path):
    operator = Operator(tmp_path, ALLOWED.replace("bakery", "absent"))
    assert (
        operator.hears(study_text("s", model='kind = "torch"\npackage = "absent:build"')) is False
    )
    assert "must be installed" in operator.types("approve", "s", "--accept-risk", "--yes")


def test_noise_does_not_spare_a_package_the_operators_consent(tmp_path):
    operator = Operator(tmp_path, ALLOWED)
    operator.approve_in_advance()
    privacy = "[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds = { age = [0, 99], dose = [0, 9] }"
    text = study_text("s", "rounds = 1", 'kind = "torch"\npackage = "bakery:build"', more=privacy)
    assert operator.hears(text) is False
    assert "keep nothing from one example" in " ".join(
        operator.types("approve", "s", "--yes").split()
    )


@pytest.mark.parametrize("rehearsal", [True, False])
def test_only_a_rehearsal_shows_the_traceback(tmp_path, monkeypatch, rehearsal):
    operator = Operator(tmp_path, ALLOWED, rehearsal)
    monkeypatch.setattr(Opening, "admit", lambda *_: {}["a patient's value"])
    reason = operator.is_asked(STUDY, "run1")
    assert ("a patient's value" in reason) == ("test_packages.py" in reason) == rehearsal
