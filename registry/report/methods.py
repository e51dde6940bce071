"""The methods paragraph: what an analysis did, from its settings and its results."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...core.results import SUPPRESSED
from ...learning.method import AnalysisSettings
from ...learning.method.kinds import method_class
from ...learning.method.outcome import Outcome
from ..summary import AnalysisSummary
from .notation import shown
from .participants import stages
from .question import filters
from .results import split

_MODELS = {
    "linear": "linear regression",
    "logistic": "logistic regression",
    "poisson": "Poisson regression",
    "negative_binomial": "negative binomial regression",
    "ordinal": "proportional-odds regression",
    "cox": "Cox regression",
    "trees": "gradient-boosted trees",
    "mlp": "a multilayer perceptron",
    "torch": "a PyTorch network",
    "recipe": "a network that was trained by a package's own recipe",
    "image": "a pretrained image network under a new head",
    "text": "a pretrained text encoder under a new head",
    "multitask": "a multitask network on molecular fingerprints",
    "next_word": "a network that predicts the next word",
}
_SITES = {
    "fixed": "Each silo had an intercept of its own.",
    "random": "The silos had normally distributed random intercepts, fitted by {}.",
}
_STANDARDISED = ("logistic", "poisson", "negative_binomial")
# How the notes begin in which a method says what it decided as it ran.
_ROBUST = "Standard errors are robust", "The bands and any test are robust"
_IMPUTED = ("Missing values of",)
_WEIGHTED = "Rows are weighted", "Estimates, medians and any test are weighted"
_CROSS_VALIDATED = ("Scores that start with cv_",)
_KNOTS = ("The knots of",)
# Notes whose matter the paragraph has in its own words.
_RETOLD = (
    "Adjusted for site",
    "The hazards are cause-specific",
    "The test of proportional hazards is",
    "The Kaplan-Meier curves, the groups' events",
    "These are the scores of",
    "Absolute risks are those of",
)
_MOST_NAMED = 30
_SETTING = re.compile(r" \(min_(cell|silos)\)")
_Options = Mapping[str, Any]


def _all(names: Iterable[object], last: str = "and") -> str:
    texts = [f"{name:g}" if isinstance(name, float) else str(name) for name in names]
    if len(texts) > _MOST_NAMED:
        texts[_MOST_NAMED:] = [f"{len(texts) - _MOST_NAMED:,} more"]
    return f" {last} ".join(filter(None, (", ".join(texts[:-1]), *texts[-1:])))


def _noted(outcome: Outcome, beginnings: tuple[str, ...]) -> list[str]:
    return [note for note in outcome.notes if note.startswith(beginnings)]


def _outcome(options: _Options) -> str:
    name = options.get("target") or options.get("event") or _all(options.get("targets", ()))
    name = name if isinstance(name, str) else _all(name)
    name += f" = {options['positive']}" if options.get("positive") else ""
    return f"the time ({options['time']}) to {name}" if "time" in options else str(name)


def _rows(asked: AnalysisSettings, outcome: Outcome) -> Iterator[str]:
    if rules := filters(asked):
        yield f"Rows took part if {_all(rules)}."
    if lines := stages(outcome)[0]:
        fates = [
            f"{stage[0].lower()}{stage[1:]} ({'number ' * (rows == SUPPRESSED)}{shown(rows)})"
            for stage, rows in lines[1:-1]
            if rows != 0
        ]
        others = f"The others were {'; '.join(fates)}." if fates else "None was left out."
        yield f"In all, {shown(lines[-1][1])} rows were used. {others}"


def _by(options: _Options) -> str:
    return f", for each level of {options['by']}" if options.get("by") else ""


def has_standard_errors(outcome: Outcome) -> bool:
    return any("std_error" in row for row in outcome.coefficients.values())


def _described(options: _Options) -> Iterator[str]:
    by = _by(options)
    yield (
        "Numbers were described by mean and standard deviation, and by median and quartiles read "
        f"from counts between cut points, and categories by counts{by}."
    )
    if by:
        yield "Groups were compared by standardised mean differences, without tests."
    yield "Missing values were counted, and not imputed."


def _entry(options: _Options) -> Iterator[str]:
    if options.get("entry"):
        yield f"Rows were at risk only after {options['entry']}."


def _curves(options: _Options, outcome: Outcome) -> Iterator[str]:
    by = _by(options)
    if competing := options.get("competing"):
        yield (
            f"Cumulative incidence was estimated by Aalen and Johansen's method for "
            f"{_outcome(options)}, with {_all(competing)} competing{by}. Freedom from every event "
            "was estimated by Kaplan and Meier's."
        )
    else:
        yield f"Kaplan-Meier curves were estimated for {_outcome(options)}{by}."
    yield from _entry(options)
    if any(row.get("ci_low") is not None for row in outcome.tables.get("kaplan_meier", [])):
        yield "The 95% bands are pointwise, on the log-log scale."
    if "log_rank" in outcome.tables:
        each = " of each cause's hazard" * bool(competing)
        is_robust = _noted(outcome, _WEIGHTED + _ROBUST)
        test = "the robust score test of a Cox model" if is_robust else "a log-rank test"
        yield f"Groups were compared by {test}{each}, not stratified by silo."


def _interaction(crossed: str | Iterable[str]) -> str:
    return f"the interaction {crossed if isinstance(crossed, str) else ':'.join(crossed)}"


def _terms(asked: AnalysisSettings, options: _Options, outcome: Outcome) -> Iterator[str]:
    """A stratum, or a confounder that only makes the weights, has no coefficient."""
    for name, feature in asked.features.items():
        first = f"{name}={feature.levels[-1]}" if feature.levels else name
        if first in outcome.coefficients or not outcome.coefficients:
            spline = f" (a restricted cubic spline with {feature.knot_count} knots)"
            yield name + spline * bool(feature.knots)
    yield from map(_interaction, options.get("interactions", ()))


def _propensity(asked: AnalysisSettings, options: _Options) -> Iterator[str]:
    if propensity := options.get("propensity"):
        curved = [name for name in propensity.features if asked.features[name].knots]
        more = [f"restricted cubic splines for {_all(curved)}"] * bool(curved)
        more += map(_interaction, propensity.interactions)
        terms = f", with {_all(more)}" * bool(more)
        yield f"The propensity was from a logistic model over all silos{terms}."


def _model(asked: AnalysisSettings, options: _Options, outcome: Outcome) -> Iterator[str]:
    kind, terms = options["kind"], _all(_terms(asked, options, outcome))
    model = _MODELS.get(kind, f"of the kind {kind}") + " with Firth's correction" * bool(
        options.get("firth")
    )
    model += f" for {target}" if (target := _outcome(options)) else ""
    yield f"The model was {model}, on {terms}." if terms else f"The model was {model}."
    yield from _noted(outcome, _KNOTS)
    if offset := options.get("offset") or options.get("exposure"):
        yield f"The offset was {'the log of ' * (not options.get('offset'))}{offset}."
    if options.get("ridge"):
        yield f"It had a ridge penalty of {options['ridge']:g}."
    if kind == "cox":
        strata, ties = _all(["silo", *options.get("strata", ())]), options["ties"].capitalize()
        yield f"It was stratified by {strata}, with {ties}'s method for ties."
        yield from _entry(options)
        if competing := options.get("competing"):
            yield f"Hazards are cause-specific, with {_all(competing)} taken as censoring."
    elif site := options.get("site"):
        yield _SITES[site].format("REML" if kind == "linear" else "adaptive quadrature")
    elif "site" in options:
        yield "It was not adjusted for silo."


def _missing(asked: AnalysisSettings, options: _Options, outcome: Outcome) -> Iterator[str]:
    default = method_class(options["kind"], bool(asked.privacy)).default_missing
    is_curve = options["kind"] == "survival"
    read = [options.get("by"), *asked.model.further_features()] if is_curve else asked.features
    rules: dict[str, list[str]] = {}
    for name, feature in asked.features.items():
        if name in read:
            rules.setdefault(feature.missing or default, []).append(name)
    lines, among = stages(outcome)
    imputed = [
        n for n in rules.get("impute", ()) if not lines or f"With {n} imputed" in dict(among)
    ]
    if drawn := _noted(outcome, _IMPUTED):
        yield from drawn
        yield from (note for note in _noted(outcome, ("Fewer than",)) if "stands in" in note)
    elif imputed:
        yield f"Missing values of {_all(imputed)} were replaced by the mean or commonest level."
    if names := rules.get("level"):
        yield f"Missing values of {_all(names)} were a level of their own."
    if names := rules.get("keep"):
        yield f"Rows that lacked {_all(names, 'or')} were kept as they were."
    if list(rules) == ["drop"]:
        yield "Only complete rows were analysed."


def _errors(asked: AnalysisSettings, options: _Options, got: AnalysisSummary) -> Iterator[str]:
    outcome = got.outcome
    if has_standard_errors(outcome):
        if not (robust := _noted(outcome, _ROBUST)):
            by = "Student's t" if options["kind"] == "linear" else "the normal distribution"
            by = "Student's t" if _noted(outcome, _IMPUTED) else by
            if options.get("site") == "random":
                by = "Student's t on Satterthwaite's degrees of freedom"
            yield f"Standard errors are the model's own, and Wald intervals use {by}."
        yield from robust
        yield "P values are two-sided, and not adjusted for multiple tests."
    elif got.rounds and not (outcome.coefficients and options.get("ridge")):
        strategy = f", by {asked.training.strategy}" * bool(asked.training.strategy)
        yield f"It was trained for {got.rounds:,} round{'s' * (got.rounds > 1)}{strategy}."
    if outcome.coefficients and not has_standard_errors(outcome):
        yield "It has no standard errors."


def _extras(options: _Options, outcome: Outcome) -> Iterator[str]:
    if options.get("treatment") and options["kind"] in _STANDARDISED:
        what = "Risks" if options["kind"] == "logistic" else "Rates"
        yield (
            f"{what} under each level of {options['treatment']} were standardised over all "
            "patients (g-computation), with errors by the delta method."
        )
    if subgroups := options.get("subgroups"):
        yield (
            f"For subgroups of {_all(subgroups)}, the model was fitted again with that feature's "
            "interaction with the treatment, which had a Wald test on the model's own scale."
        )
    if "heterogeneity" in outcome.tables:
        yield "Heterogeneity between silos was estimated by DerSimonian and Laird's method."
    if "ph_test" in outcome.tables:
        test = "a robust score test" if _noted(outcome, _WEIGHTED) else "a score test"
        yield (
            f"Proportional hazards were checked by {test} against time itself (the identity "
            "transform)."
        )
    if "absolute_risk" in outcome.tables:
        yield (
            "Absolute risks are for a patient whose terms are at their means, under one baseline "
            "hazard for all silos."
        )


def _scoring(asked: AnalysisSettings, outcome: Outcome) -> Iterator[str]:
    rows = {split(name)[0] for name in outcome.metrics}
    if getattr(asked.model, "site", None) and rows & {"held_out", "cross_validated"}:
        yield "Predictions used one intercept for all silos."
    if _noted(outcome, _IMPUTED) and rows & {"held_out", "cross_validated"}:
        yield "To predict a row, the mean or commonest level stood in for a missing value."
    if "held_out" in rows:
        yield "Performance was measured on held-out rows."
    if asked.validation and (folds := asked.validation.folds) != "silo":
        yield f"It was cross-validated in {folds} folds of patients, with all fitting within each."
    elif asked.validation:
        step = any("Newton step" in note for note in _noted(outcome, _CROSS_VALIDATED))
        how = ", with the others' fit reached in one corrected Newton step" * step
        yield f"It was cross-validated by leaving out each silo in turn{how}."
    elif "training" in rows and "held_out" not in rows and not outcome.tables.get("effects"):
        yield "It was not validated on other rows."


def is_told(note: str) -> bool:
    """Whether the paragraph says all that a result's note does."""
    return note.startswith((*_ROBUST, *_IMPUTED, *_WEIGHTED, *_CROSS_VALIDATED, *_KNOTS, *_RETOLD))


def cautions(outcomes: Mapping[str, Outcome]) -> dict[str | None, list[str]]:
    """The other notes, less the names of settings. Those of every analysis go under None."""
    own = {
        title: [_SETTING.sub("", note) for note in outcome.notes if not is_told(note)]
        for title, outcome in outcomes.items()
    }
    first, *others = own.values()
    shared = [note for note in first if others and all(note in notes for notes in others)]
    return {None: shared} | {t: [n for n in notes if n not in shared] for t, notes in own.items()}


def _analysis(asked: AnalysisSettings, got: AnalysisSummary) -> Iterator[str]:
    options, outcome = dict(asked.model), got.outcome
    if got.kind == "describe":
        yield from _described(options)
    elif got.kind == "survival":
        yield from _curves(options, outcome)
        yield from _missing(asked, options, outcome)
        yield from _noted(outcome, _WEIGHTED + _ROBUST)
        yield from _propensity(asked, options)
    elif got.kind == "validate":
        whose = getattr(options["registered"], "uri", f"a stated {options['family']} model")
        yield f"The predictions of {whose} were scored on all rows. Nothing was fitted."
        yield from _missing(asked, options, outcome)
    elif got.kind == "custom":
        yield f"The analysis was that of the package {asked.model.code()}."
        yield from filter(is_told, outcome.notes)
    else:
        yield from _model(asked, options, outcome)
        yield from _missing(asked, options, outcome)
        yield from _noted(outcome, _WEIGHTED)
        yield from _propensity(asked, options)
        yield from _errors(asked, options, got)
        yield from _extras(options, outcome)
        yield from _scoring(asked, outcome)


def paragraphs(analyses: Mapping[str, tuple[AnalysisSettings, AnalysisSummary]]) -> dict[str, str]:
    """One for each analysis that has a result. Rows that all of them share are told of once."""
    done = {name: pair for name, pair in analyses.items() if not pair[1].failure}
    rows = {name: " ".join(_rows(asked, got.outcome)) for name, (asked, got) in done.items()}
    shared = {"": next(iter(rows.values()))} if len(set(rows.values())) == 1 < len(rows) else {}
    return shared | {
        name: " ".join([rows[name]] * (not shared) + [*_analysis(*pair)]).strip()
        for name, pair in done.items()
    }
