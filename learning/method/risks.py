"""What neither the leverage test nor noise covers, in words for the operator who must accept it."""

from collections.abc import Iterable

from ...core.settings import listed
from .agreement import Agreement
from .interface import method_for
from .kinds import method_class
from .study import Study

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
_STATED_START = (
    "Gradient steps from coefficients that the analyst states can be aimed at single patients, "
    "whose values the coordinator can then read."
)
_OF_KIND = {
    "trees": "Trees are grown from histograms, and a bin often holds one patient, whose outcome "
    "and rough values the coordinator can then read.",
    "torch": f"{_NETWORK} The network is a package's own code.",
    "custom": _PACKAGE,
}


def _risk_of(kind: str, private: bool) -> str | None:
    """Goes by the kind alone, so that no package is imported to answer."""
    if kind != "custom" and (private or method_class(kind).is_linear):
        return None
    return f"{_OF_KIND.get(kind, _NETWORK)} {_UNTESTED}"


def _of_kinds(kinds: Iterable[str], study: Study) -> dict[str, str]:
    return {kind: risk for kind in kinds if (risk := _risk_of(kind, bool(study.privacy)))}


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
    linear = (a for a in analyses if a.derive and not (study.privacy or a.model.kind in found))
    if packed := {n for a in linear for n in method_for(a, _ANY).derivation.untested()}:
        found["derive"] = (
            f"The sum of {listed(sorted(packed))} could hold several numbers at different scales, "
            "one of them a single patient's, which the leverage test would not see. Read the "
            "expression, and accept only a formula that you recognise."
        )
    if study.waive is not None:
        found["waive"] = (
            "The study sets the leverage test aside. The values of patients who differ from an "
            "earlier run, or who stand out within this one, can be read from the results."
        )
    return found


def risks_to_accept(study: Study) -> dict[str, str]:
    """Its own, and those of any other study that its approval would cover."""
    kinds = study.protocol.kinds if study.protocol and study.under_protocol else ()
    return _of_kinds(kinds, study) | risks(study)


def approval_command(study: Study, silo_file: str = "SILO.toml") -> str:
    return f"cosilo silo approve {silo_file} {study.name}" + " --accept-risk" * bool(risks(study))
