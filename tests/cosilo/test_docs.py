import re
import runpy
from pathlib import Path

import pytest

from cosilo.services.rehearsal import silos_in
from cosilo.studies import load_study

ROOT = Path(__file__).parents[2]


def test_the_reference_is_that_of_the_schema():
    generator = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run docs/make_reference.py"


def anchors(page):
    """Those that GitHub makes of its headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("cosilo/examples/*/study.toml")), ids=lambda f: f.parent.name
)
def test_each_example_is_a_valid_study_with_silos(file, monkeypatch):
    if 'kind = "recipe"' in file.read_text():  # reading the study imports its package
        pytest.importorskip("torch")
        monkeypatch.syspath_prepend(next(file.parent.glob("*/pyproject.toml")).parent)
    assert len(silos_in(file.parent / "silos", load_study(file))) >= 3


def test_the_method_in_the_manual_is_the_one_that_is_tested():
    method = (ROOT / "docs" / "weighted.py").read_text()
    assert method in (ROOT / "docs" / "architecture.md").read_text()


@pytest.mark.parametrize("file", ["docs/softmax.py", "cosilo/examples/recipe/smallcnn/smallcnn.py"])
def test_the_code_in_the_manual_is_the_code_that_runs(file):
    assert (ROOT / file).read_text() in (ROOT / "docs" / "recipes.md").read_text()
