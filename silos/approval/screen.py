"""The whole of a proposed study in plain words, for the operator who decides on it."""

from collections import Counter
from collections.abc import Callable, Mapping
from datetime import datetime

from ...core.errors import CosiloError
from ...learning.cells.columns import Condition, Feature
from ...learning.method import AnalysisSettings
from ...learning.method.packages import installed
from ...learning.method.protocol import StudyProtocol
from ...learning.method.risks import approval_command, risks_to_accept
from ...learning.method.study import Study
from ...learning.noisy.guarantee import guarantee
from ...learning.plan import Plan
from ...privacy.accounting import epsilon_at, patient_cost
from ...privacy.identity import fingerprint
from ..config import SiloConfig
from ..records.ledger import Ledger
from .approvals import (
    ID_DIGITS,
    Approvals,
    Candidate,
    has_changed,
    has_ended,
    runs_a_day,
    study_of,
)
from .policy import allowed_plan
from .quoting import Facts, assigned, named, names, quoted
from .standing import MOST_REFUSALS, Standing, standing

# Any other key of a study is listed under Settings, so that a new one is never left out.
_IN_WORDS = {"name", "purpose", "table", "silos", "holdout", "features", "where", "model"}
_IN_WORDS |= {"analyses", "privacy", "schedule", "waive", "protocol", "derive"}


def _minute(time: float) -> str:
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M}"


def _status(config: SiloConfig, entry: Candidate, record: Standing | None) -> list[str]:
    study, decision = entry.study, entry.decision
    status = Approvals(config).status(entry.id, entry.proposal, study)
    how = f"`{approval_command(study, config.file.name)}`, or `reject`"
    if status != "rejected" and has_ended(study):
        return ["ended: the protocol's last day has passed"]
    if status == "approved" and record and record.suspended:
        return [f"suspended after {MOST_REFUSALS} refusals. Read them below, and then:", how]
    if status == "approved" and decision is None:
        status = "approved in advance, by this silo's policy"
    elif status == "approved" and decision and decision.expires:
        status += f" until {_minute(decision.expires)}"
        status += f", for {decision.runs} run(s)" if decision.runs else ""
    elif status == "waiting":
        again = " again, as your approval did not accept the risk" * bool(decision)
        if changed := Approvals(config).changed_packages(decision, study):
            again = f" again, as you approved another version of {names(changed)}"
        if has_changed(decision, entry.proposal):
            again = " again, as this release of cosilo has changed the study's method"
        return [f"waiting for you{again}:", how]
    return [status]


def _members(config: SiloConfig, entry: Candidate) -> list[str]:
    changed = "CHANGED since a study that you approved: check it with its operator"
    notes = dict.fromkeys(Approvals(config).changed_identities(entry), changed)
    notes[config.name] = "(this silo)"
    members = entry.proposal.members.items()
    return [f"{fingerprint(key)}  {name}  {notes.get(name, '')}".rstrip() for name, key in members]


def _feature(name: str, feature: Feature) -> str:
    stated = ({} if feature.levels else {"type": feature.type}) | feature.stated()
    return f"{named(name)}: {assigned(stated)}"


def _derived(derive: Mapping[str, str]) -> list[str]:
    return [f"{named(name)} = {quoted(text)}" for name, text in derive.items()]


def _filters(where: Mapping[str, Condition]) -> list[str]:
    return [f"only rows where {named(c)}: {assigned(rule.stated())}" for c, rule in where.items()]


def _analysis(name: str, analysis: AnalysisSettings) -> list[str]:
    given = analysis.stated()
    if words := given["model"].get("words"):
        given["model"]["words"] = f"all {len(words):,} under Vocabulary"
    lines = [f"{name}: {assigned(given['model'])}"]
    lines += [f"features: {names(analysis.features)}"] if analysis.features else []
    lines += [f"training: {assigned(given['training'])}"] if given.get("training") else []
    return lines + _filters(analysis.where)


def _analyses(study: Study, plan: Plan | None) -> Facts:
    facts, checks = [], plan.clearing.sums if plan and plan.clearing else []
    for name, analysis in study.parts().items():
        lines, leaves = _analysis(name, analysis), []
        if plan:
            columns = plan.methods[name].columns()
            for required, fate in ((True, "left out"), (False, "kept")):
                if found := [column.name for column in columns if column.required == required]:
                    lines.append(f"a row is {fate} if it lacks any of: {names(found)}")
            if code := analysis.model.code():
                lines.append(f"runs the package {named(code)}, {installed(code)}")
            times: Counter[tuple[str, int]] = Counter()  # folds and candidates repeat their sums
            for sum in (sum for sum in plan.sums_of(name) if sum not in checks):
                times[sum.reveals, plan.fewest(sum)] += sum.times
            leaves = ["masked, and read only as sums:"] + [
                f"{reveals} (up to {most}x, over {fewest} or more silos)"
                for (reveals, fewest), most in times.items()
            ]
        facts += [("Analysis", lines), ("What leaves", leaves)]
    checked = [
        "For the disclosure checks, masked sums of: the patients in each level, class and filter; "
        "and, where the leverage test applies, the products of the terms of this and earlier "
        "studies, whose pooled values the other members see too."
    ]
    return [*facts, ("Checks", checked * bool(checks))]


def _protocol(study: Study, protocol: StudyProtocol) -> list[str]:
    scope = (
        "Approving it allows ANY study within these limits, with the same table, members, holdout "
        "and privacy, and you are not asked again. The study above is one of them."
        if study.under_protocol
        else "A study with a waiver is approved alone. This approves no other study."
    )
    return [
        f"{protocol.name}. {scope}",
        f"at most {protocol.runs} run(s), until {protocol.expires}",
        f"kinds: {names(protocol.kinds)}",
        f"columns: {names(protocol.columns)}",
        *(f"may derive {line}" for line in _derived(protocol.derive)),
        *(f"always {line}" for line in _filters(protocol.cohort())),
        *(
            f"may filter on {named(column)}: {quoted([_choice(choice) for choice in choices])}"
            for column, choices in protocol.filters.items()
        ),
    ]


def _choice(choice: Condition) -> object:
    return choice.value() or choice.stated()


def _history(record: Standing) -> Facts:
    ran = []
    for run in record.runs:
        more = f", by {run.analyst}" * bool(run.analyst) + ", not cleared" * (not run.cleared)
        ran.append(f"{_minute(run.started)}, run {run.run}{more}")
        for name, analysis in study_of(run.proposal).parts().items():
            ran.append(f"  {'; '.join(_analysis(name, analysis))}")
    refusals = [f"{_minute(each.time)}: {quoted(each.reason)}" for each in record.refusals]
    return [("Ran so far", ran), ("Refusals", refusals)]


def _privacy(config: SiloConfig, study: Study, plan: Plan | None) -> list[str]:
    if (privacy := study.privacy) is None:
        lines = ["No noise is added, so sums and the model can reveal something about rows."]
        off = "Your min_cell is under 2: if every member's is, all disclosure checks are off."
        return lines + [off] * (config.policy.min_cell < 2)
    lines = [guarantee(privacy, privacy.epsilon), assigned(privacy.stated())]
    runs = study.protocol.runs if study.protocol and study.under_protocol else 1
    if plan and (runs > 1 or privacy.protect == "silo"):
        total = epsilon_at(runs * patient_cost(plan.releases()), privacy.delta)
        lines.append(f"To one patient of this silo, {runs} run(s) cost epsilon {total:.3g}.")
    if plan and not (found := Ledger(config, study.table).statement()).budget:
        lines.append(
            f"The table has no budget, and its runs so far have cost epsilon {found.spent:.3g}. "
            f"This approval ends before its own runs pass {config.policy.max_epsilon:g}."
        )
    return lines


def _how_often(study: Study) -> str:
    when = "when the coordinator starts it"
    if rule := study.schedule:
        timed = f"cron {quoted(rule.cron)}" if rule.cron else f"every {quoted(rule.interval)} s"
        when = f"{timed} ({rule.timezone}), and {when}"
    return f"{when}; at most {runs_a_day(study)} runs a day"


def _risks(entry: Candidate) -> list[str]:
    accepted = entry.decision.accepted if entry.decision else ()
    lines = [
        f"{key}{' (accepted)' * (key in accepted)}: {text}"
        for key, text in risks_to_accept(entry.study).items()
    ]
    lines += ["Accepting holds for every study of the protocol."] * bool(
        lines and entry.study.under_protocol
    )
    return lines + [f"The waiver's reason: {quoted(entry.study.waive)}"] * bool(entry.study.waive)


def in_words(config: SiloConfig, entry: Candidate, faults: Callable[[Plan], list[str]]) -> Facts:
    """A vocabulary comes first, so that it cannot scroll the rest away, and any risk last."""
    study, plan, refused = entry.study, None, []
    status, dangers = [entry.status], []
    record = standing(config.home, entry.id, entry.decision) if study.under_protocol else None
    try:
        status, dangers = _status(config, entry, record), _risks(entry)
        plan = allowed_plan(config, study, len(entry.proposal.members))
    except CosiloError as error:
        refused = [str(error)]
    lists = dict.fromkeys(getattr(part.model, "words", ()) for part in study.parts().values())
    held_out = f", {100 * study.holdout:.10g}% held out for testing" if study.holdout else ""
    others = {key: value for key, value in study.stated().items() if key not in _IN_WORDS}
    if study.model:  # its [training] is shown with the analysis
        others.pop("training", None)
    shares = config.policy.share_scores and study.privacy is None
    return [
        ("Vocabulary", [" ".join(map(named, words)) for words in lists]),
        ("Study", [f"{study.name}  (id {entry.id[:ID_DIGITS]})"]),
        ("Status", status),
        ("Asked by", [f"the analyst {who}" if who else "the coordinator" for who in entry.askers]),
        ("Purpose", [quoted(study.purpose) if study.purpose else "none given"]),
        ("Table", [named(study.table) + held_out]),
        ("Members", _members(config, entry)),
        ("Columns", [names(plan.columns())] if plan else []),
        ("Derived", _derived(study.derive)),
        ("Features", [_feature(name, feature) for name, feature in study.features.items()]),
        ("Settings", [assigned(others)]),
        *_analyses(study, plan),
        ("Also leaves", ["this silo's own scores, unmasked (share_scores)"] * shares),
        ("Protocol", _protocol(study, study.protocol) if study.protocol else []),
        *(_history(record) if record else []),
        ("Privacy", _privacy(config, study, plan)),
        ("Your table", faults(plan) if plan else []),
        ("How often", [_how_often(study)]),
        ("Risk", dangers),
        ("Refused", refused),
    ]
