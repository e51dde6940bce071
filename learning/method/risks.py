"""What neither the leverage test nor noise covers, in words for the operator who must accept it."""

from collections.abc import Iterable

from ...core.settings import listed
from .agreement import Agreement
from .interface import Method, method_for
from .kinds import method_class
from .rules import Reported
from .study import AnalysisSettings, Study

_ANY = Agreement(silos=3, quorum=3)
_UNTESTED = (
    "It is neither tested against this table's other releases nor remembered for later ones, so "
    "setting it against them can give a patient away too."
)
_NETWORK = (
    "A network can memorise the rows that it trains on. The model, and each round's summed "
    "change, can show that a patient took part, and what their row holds."
)
_PACKAGE = (
    "It runs a package's own code on your rows. cosilo cannot tell what that code sums, nor "
    "whether any noise that it adds is enough, so it can reveal any patient's values."
)
_PRIVATE_PACKAGE = (
    "It runs a package's own code on your rows. cosilo samples, clips and adds the noise, but the "
    "guarantee needs that code to keep nothing from one example to the next, and to send nothing."
)
_STATED_START = (
    "Gradient steps from coefficients that the analyst states can be aimed at single patients, "
    "whose values the coordinator can then read."
)
_FOLDS = (
    "The model is fitted again without each fold, and those sums are kept on the coordinator's "
    "disk until the run ends. A level can have a single patient in a fold."
)
_WITHOUT_SILO = (
    "The model is fitted again without each silo. By subtraction, the coordinator can read each "
    "silo's own sums, and the other members can see how its model differs."
)
# The keys of a regression's [model] with which a silo can work out the fit without itself.
_ONE_STEP = {"kind", "target", "positive", "negative", "classes", "intercept", "interactions"}
_ONE_STEP |= {"offset", "exposure", "ridge", "standardize", "robust", "treatment", "subgroups"}
_ONE_STEP |= {"time", "event", "entry", "ties", "strata", "competing", "risk_at", "firth"}
_OF_KIND = {
    "trees": "Trees are grown from histograms, and a bin often holds one patient, whose outcome "
    "and rough values the coordinator can then read.",
    "torch": f"{_NETWORK} The network is a package's own code.",
    "recipe": f"{_NETWORK} {_PACKAGE}",
    "custom": _PACKAGE,
}


def is_exact_regression(analysis: AnalysisSettings) -> bool:
    kind = method_class(analysis.model.kind)
    return bool(kind.is_linear and kind.fits and analysis.training.strategy in (None, "newton"))


def hides_its_folds(analysis: AnalysisSettings) -> bool:
    """Whether its `[validation]` stores no fold's sums, and makes none over some of the silos."""
    if analysis.validation is None or analysis.validation.folds != "silo":
        return is_exact_regression(analysis)
    imputes = any(feature.missing == "impute" for feature in analysis.features.values())
    plain = analysis.model.stated().keys() <= _ONE_STEP and not imputes
    return is_exact_regression(analysis) and plain and analysis.model.kind != "negative_binomial"


def _risk_of(kind: str, private: bool) -> str | None:
    """What a model of this kind can reveal, if anything. No package is imported to answer."""
    if private and kind in ("torch", "recipe"):
        return _PRIVATE_PACKAGE
    if kind != "custom" and (private or method_class(kind).is_linear):
        return None
    return f"{_OF_KIND.get(kind, _NETWORK)} {_UNTESTED}"


def _of_kinds(kinds: Iterable[str], study: Study) -> dict[str, str]:
    return {kind: risk for kind in kinds if (risk := _risk_of(kind, bool(study.privacy)))}


def _mixed_times(method: Method) -> list[str]:
    shown = (rule for rule in method.rules() if isinstance(rule, Reported) and not method.fits)
    return method.derivation.mixed([rule.column for rule in shown])


def risks(study: Study) -> dict[str, str]:
    """What the study can reveal, by kind of model, or by the setting that is the cause."""
    analyses = study.parts().values()
    found = _of_kinds((analysis.model.kind for analysis in analyses), study)
    linear = (a for a in analyses if not (study.privacy or a.model.kind in found))
    if not all(method_for(a, _ANY).leverage_tested for a in linear):
        found["initial"] = f"{_STATED_START} {_UNTESTED}"
    if not study.privacy and any((a.training.sample or 1) < 1 for a in analyses):
        found["sample"] = (
            "Each round trains on some of the silos, so the models of two runs can differ by one "
            "silo's own update."
        )
    derived = [
        method_for(a, _ANY)
        for a in analyses
        if a.derive and not (study.privacy or a.model.kind in found)
    ]
    if mixed := {name for method in derived for name in _mixed_times(method)}:
        found["time"] = (
            f"A curve's median is one patient's value of {listed(sorted(mixed))}, which is worked "
            "out from several columns. It could show who that is, and another of their values. "
            "Read the expression, and accept only a span of time."
        )
    if packed := {name for method in derived for name in method.derivation.untested()}:
        found["derive"] = (
            f"The sum of {listed(sorted(packed))} could hold several numbers at different scales, "
            "one of them a single patient's, which the leverage test would not see. Read the "
            "expression, and accept only a formula that you recognise."
        )
    for analysis in (a for a in analyses if a.validation and not hides_its_folds(a)):
        if analysis.validation and analysis.validation.folds == "silo":
            found["folds by silo"] = _WITHOUT_SILO
        elif analysis.model.kind not in found:
            found["folds"] = _FOLDS
    if study.waive is not None:
        found["waive"] = (
            "The study sets the leverage test aside. The values of patients who differ from an "
            "earlier run, or who stand out within this one, can be read from the results."
        )
    return found


def risks_to_accept(study: Study) -> dict[str, str]:
    """The study's own risks, and those of any other study that its approval would cover."""
    kinds = study.protocol.kinds if study.protocol and study.under_protocol else ()
    return _of_kinds(kinds, study) | risks(study)


def approval_command(study: Study, silo_file: str = "SILO.toml") -> str:
    return f"cosilo silo approve {silo_file} {study.name}" + " --accept-risk" * bool(risks(study))
