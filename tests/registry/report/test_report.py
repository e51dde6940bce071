import csv
import io
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric

from cosilo.core.errors import CosiloError
from cosilo.learning.method.outcome import Curves, ForestPlot, Line, Outcome
from cosilo.learning.method.study import Study
from cosilo.registry.report import plots
from cosilo.registry.report.export import report_files, save_report
from cosilo.registry.report.figures import illustrations
from cosilo.registry.report.notation import shown
from cosilo.registry.report.page import files_of
from cosilo.registry.text import as_csv, key, markdown


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def written(store, finished, tmp_path_factory):
    files = save_report(
        report_files(store, finished[0].run_id[:8]), tmp_path_factory.mktemp("out") / "new"
    )
    return {file.name: file.read_text("utf-8") for file in files}


def test_the_page_stands_alone_and_keeps_text_as_text(written, trial):
    page = Page(written["report.html"])
    assert {"<script>alert(1)</script>", "=1+1", trial.study("a").purpose} <= set(page.texts)
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    images = [attrs["src"] for tag, attrs in page.tags if tag == "img"]
    assert len(images) == 6 and all(source.startswith("data:") for source in images)


def test_the_page_tells_the_whole_story(written, trial):
    texts = set(Page(written["report.html"]).texts)
    assert {"What was asked", "Who took part", "Did the silos gain?"} <= texts
    assert {"Rows used and excluded", "Flow of participants", "Methods"} <= texts
    assert {"north", "1a2b", "n = 600", "rows in each level", "models:/admissions/1"} <= texts
    area = (trial.outcome.metrics[f"test_auroc{end}"] for end in ("", "_ci_low", "_ci_high"))
    assert "{:.3f} ({:.3f} to {:.3f})".format(*area) in texts


def test_tables_hold_exact_numbers_and_no_formula(written, trial):
    rows = {row["term"]: row for row in csv.DictReader(io.StringIO(written["coefficients.csv"]))}
    assert "'=1+1" in rows and "=1+1" not in rows
    assert float(rows["age"]["estimate"]) == trial.outcome.coefficients["age"]["estimate"] < 0


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", "  =1"])
def test_formulas_are_inert_in_cells_and_headings(text):
    rows = list(csv.reader(io.StringIO(as_csv([{text: text, "a": -1.5, "b": "-2"}]), newline="")))
    assert rows == [[f"'{text}", "a", "b"], [f"'{text}", "-1.5", "-2"]]


def test_a_report_replaces_only_an_earlier_report(store, finished, tmp_path):
    (tmp_path / "silos.csv").write_text("mine")
    with pytest.raises(CosiloError, match="would replace"):
        save_report(report_files(store, finished[0].run_id), tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    first, second = (
        save_report(report_files(store, finished[0].run_id), tmp_path / "new") for _ in range(2)
    )
    assert first == second
    with pytest.raises(CosiloError, match="cannot be written"):
        save_report(report_files(store, finished[0].run_id), tmp_path / "silos.csv")


def test_a_run_without_a_report_says_why(store, trial, name, tmp_path):
    tracker = trial.start(store, name)
    tracker.stop("A silo was away.")
    with pytest.raises(CosiloError, match="did not finish"):
        save_report(report_files(store, tracker.run_id), tmp_path)
    for unknown in ("f" * 32, "%", "' or '1", ""):
        with pytest.raises(CosiloError, match="No run's id begins"):
            save_report(report_files(store, unknown), tmp_path)


@given(st.text(alphabet="ab./ <=$\n_é", max_size=12) | st.text(min_size=240, max_size=300))
def test_any_name_becomes_a_key_of_its_own(name):
    _validate_metric(key(name), 1.0, 0, 0)
    assert key(name) != key(name + "<")


def test_markdown_keeps_prose_and_disarms_markup():
    prose = "Who is re-admitted (within 30 days)? Ages: 18/65."
    assert markdown(prose) == prose
    assert not re.search(r"[<\[*`\n]|://", markdown("<b>\n[a](http://x.invalid) *c* `d`"))


LABELS = ["$x_{$", "$5 to $10", "_hidden", "<b>&", "年齢", "bell\a"]
NAN = float("nan")


@pytest.mark.parametrize(
    "plot",
    [
        Curves("t", "x", "y", [Line(s, [0, 1], [1, 0], [0, NAN], [1, 1]) for s in LABELS], True),
        ForestPlot(
            "t", "x", LABELS, [0, 1e-300, 1, 2, 1e300, NAN], [0] * 6, [1e308] * 6, ratio=True
        ),
    ],
)
def test_labels_show_as_typed(plot):
    (drawn,) = illustrations(Outcome(plots={"any": plot}), {})
    for narrow in (False, True):
        picture = ElementTree.fromstring(plots.svg(drawn.content, narrow))
        assert {label.strip("\a") for label in LABELS} <= {t.strip() for t in picture.itertext()}


def test_a_long_forest_keeps_its_largest_rows():
    plot = ForestPlot("t", "x", [f"row{i}" for i in range(500)], list(range(500)))
    (drawn,) = illustrations(Outcome(plots={"any": plot}), {})
    assert re.findall(r">row(\d+)<", plots.svg(drawn.content)) == [*map(str, range(460, 500))]
    assert "the 40 largest of 500" in drawn.title


def test_numbers_read_well():
    cells = [20186, 0.81234, -0.5, 1.8e-23, 1234.56, 0, None, NAN]
    assert [*map(shown, cells)] == ["20,186", "0.8123", "-0.5000", "1.8e-23", "1,235", "0", "", ""]


def test_a_heading_may_hold_a_dot(trial, finished):
    outcome = Outcome(tables={"table_1": [{"feature": "age", "dose=2.5 mg": 61.5}]})
    page = files_of(trial.summary(finished[0], "dots", outcome), 0)["report.html"]
    assert '<th align="right">Dose=2.5 mg</th>'.lower() in page.lower()


def test_molecules_are_not_called_patients(trial, finished):
    summary = trial.summary(finished[0], "assays", Outcome())
    study = Study(name="assays", table="t", holdout=0.2, model={"kind": "multitask"})
    page = files_of(replace(summary, study=study.model_dump_json()), 0)["report.html"]
    assert "fewer than 5 molecules" in page and "patient" not in page
