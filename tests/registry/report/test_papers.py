"""The bundled papers, from their exports to their reports, against the pooled rows."""

import html
import math
import re
from functools import cache
from xml.etree import ElementTree

import polars as pl
import pytest
from consortium import Archives, study_of

from cosilo.cli.output import print_result
from cosilo.cli.study import EXAMPLES
from cosilo.registry.report.page import files_of
from cosilo.registry.summary import AnalysisSummary, RunSummary
from cosilo.result import Analysis, Result

NO_CHAMPION = "Version 1 has no held-out c_index, so there is no champion yet."


def exports(example):
    files = sorted((EXAMPLES / example).glob("silos/*.csv"))
    return {file.stem: pl.read_csv(file, infer_schema_length=None) for file in files}


class Paper:
    def __init__(self, folder, example):
        text, silos = (EXAMPLES / example / "study.toml").read_text(), exports(example)
        study, fits = study_of(text), Archives(folder, silos, "[policy]\nmin_rows = 3").run(text)
        self.pooled = pl.concat(silos.values(), how="vertical_relaxed")
        self.outcomes = {name: fits[name].outcome for name in study.analyses}
        analyses = {
            name: AnalysisSummary(
                asked.model.kind, 1, outcome, [], [], *("models:/m/1", NO_CHAMPION) * is_model
            )
            for (name, asked), outcome in zip(
                study.parts().items(), self.outcomes.values(), strict=True
            )
            for is_model in [bool(outcome.coefficients)]
        }
        run = RunSummary("id", study.model_dump_json(), dict.fromkeys(silos, "1a"), analyses, 3, 5)
        self.files = files_of(run, 0)
        self.page = html.unescape(re.sub(r'base64,[^"]*', "", self.files["report.html"]))
        self.rows = [
            [cell.strip() for cell in re.findall(r"<t[dh]\b[^>]*>(.*?)</t[dh]>", row, re.S)]
            for row in re.findall(r"<tr>(.*?)</tr>", self.page, re.S)
        ]

    def drawn(self, plot):
        texts = ElementTree.fromstring(self.files[f"plots/{plot}.svg"]).iterfind(".//{*}text")
        return [text.text for text in texts]


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    return cache(lambda example: Paper(tmp_path_factory.mktemp(example), example))


def test_the_trial_has_table_1_as_journals_print_it(paper):
    trial = paper("trial")
    arms = [rows for _, rows in trial.pooled.sort("rx").group_by("rx", maintain_order=True)]
    ages = [rows["age"] for rows in (*arms, trial.pooled)]
    gap = abs(ages[0].mean() - ages[1].mean()) / ((ages[0].var() + ages[1].var()) / 2) ** 0.5
    means = [f"{age.mean():.1f} ({age.std():.1f})" for age in ages]
    assert ["Age, mean (SD)", *means, f"{gap:.2f}"] in trial.rows
    assert trial.rows[0][1:3] == ["placebo\n(n = 307)", "indomethacin\n(n = 295)"]
    assert ["female", "247 (80.5%)", "229 (77.6%)", "476 (79.1%)", ""] in trial.rows


def test_the_trials_effect_is_that_of_the_pooled_rows(paper):
    import statsmodels.formula.api as smf

    trial = paper("trial")
    rows = pl.concat(
        rows.with_columns(site=pl.lit(site), y=(pl.col("outcome") == "1_yes").cast(int))
        for site, rows in exports("trial").items()
        if site != "cleveland"  # no event, and so no finite intercept
    )
    fit = smf.logit("y ~ rx + age + gender + risk + sod + pdstent + site", rows.to_pandas()).fit()
    term = "rx[T.1_indomethacin]"
    odds = (math.exp(log) for log in (fit.params[term], *fit.conf_int().loc[term]))
    ratio = "{:.2f} ({:.2f} to {:.2f})".format(*odds)
    assert ["indomethacin", ratio, f"{fit.pvalues[term]:.3f}"] in trial.rows
    assert ["placebo", "1 (reference)", ""] in trial.rows
    untreated, treated = (row["risk"] for row in trial.outcomes["effect"].tables["standardised"])
    effect = trial.outcomes["effect"].tables["effects"][0]["estimate"]
    assert treated / untreated == pytest.approx(effect) and ["Arm=placebo", "17.0%"] in trial.rows
    assert "Events (Pancreatitis): 79" in trial.page
    assert "Each silo had an intercept of its own" in trial.page
    assert {"0.5", "1", "2", "P for interaction", "male"} <= set(trial.drawn("effect.effects"))


def test_the_registrys_curves_start_at_zero_and_have_numbers_at_risk(paper):
    registry = paper("registry")
    rows = registry.pooled.drop_nulls(["hgb", "mspike"]).filter(pl.col("mspike") >= 1.5)
    at_risk = [str((rows["ptime"] >= 12 * years).sum()) for years in (0, 5, 10)]
    for plot in ("kaplan_meier", "cumulative_incidence", "cumulative_incidence_2"):
        texts = registry.drawn(f"curves.{plot}")
        assert " ".join(["M-spike=1.5 or more", *at_risk]) in " ".join(texts)
        assert {"0.0", "0.00"} & set(texts)
    assert "Removed by the filter on Haemoglobin</span>: 13" in registry.page
    assert "n = 1,384" in registry.page and "Freedom from any event" in registry.page
    assert "<td>None</td>" not in registry.page and "min_cell" not in registry.page


def test_a_cox_model_reads_as_a_paper_and_not_as_a_contest(paper, capsys):
    registry = paper("registry")
    outcome = registry.outcomes["progression"]
    cox = Analysis("models:/m/1", 1, 1, 0, {}, outcome.metrics, outcome.tables, [], NO_CHAMPION)
    print_result(Result(run_id="id", silos=[], analyses={"cox": cox}), False)
    for text in (capsys.readouterr().out, registry.page):
        assert "champion" not in text and not re.search(r"\de-0\d", text)
        assert "Hazard ratio (95% CI)" in text and "<0.001" in text
    assert "stratified by silo, with Efron's method" in registry.page
    assert "Events (First event = progression): 114" in registry.page


def test_the_observational_comparison_has_the_textbooks_answer_and_its_balance(paper):
    comparison = paper("observational")
    (effect,) = comparison.outcomes["effect"].tables["effects"]
    assert effect["estimate"] == pytest.approx(3.4405, abs=1e-4)  # Hernán and Robins, chapter 12
    assert [
        "Age, mean (SD)",
        "42.8 (11.8)",
        "46.2 (12.2)",
        "43.7 (12.0)",
        "0.28",
    ] in comparison.rows
    assert ["Age", "0.28", "0.01"] in comparison.rows
    assert "0.28, 0.01" in comparison.drawn("effect.balance")
    methods = comparison.page.partition("<h2>Methods")[2]
    assert "for Weight gain, on Smoking. It was not adjusted for silo." in methods
    assert "weighted by their propensity" in methods and "Standard errors are robust" in methods
    assert "the model's own" not in methods


def test_the_prediction_model_is_shown_by_its_cross_validated_scores(paper):
    model = paper("prediction")
    scores = model.outcomes["risk"].metrics
    assert 0.8 < scores["cv_auroc"] < scores["train_auroc"]
    assert ["Measure", "Training", "Cross-validated"] in model.rows
    assert ["Age", "see its curve", "<0.001"] in model.rows
    main, _, rest = model.page.partition("<details>")
    for figure in ("ROC curve", "Calibration", "Decision curve"):
        assert f"{figure}, cross-validated" in main
    missing = model.pooled["sbp"].null_count()
    assert f"With Systolic pressure imputed: {missing}" in main
    assert "imputed 20 times" in rest and "cross-validated in 5 folds" in rest
    assert "replaced by the mean" not in rest and "champion yet" not in model.page
    assert "The knots of Age" in rest.partition("<h2>Methods")[2] and "knots of" not in main
