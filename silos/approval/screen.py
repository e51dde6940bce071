"""A proposed study in plain words, for the operator who decides on it."""

import json
from datetime import datetime

from ...core.errors import CosiloError
from ...learning.method.risks import approval_command, risks
from ...learning.noisy.guarantee import guarantee
from ...learning.plan import Plan
from ...privacy.identity import fingerprint
from ..config import SiloConfig
from .approvals import ID_DIGITS, Approvals, Candidate, runs_a_day
from .policy import allowed_plan


def _short(settings: dict[str, object]) -> str:
    def text(value: object) -> str:
        if isinstance(value, list) and len(value) > 20:
            return f"({len(value)} items)"
        return json.dumps(value, ensure_ascii=False)

    return ", ".join(f"{key} = {text(value)}" for key, value in settings.items())


def _members(config: SiloConfig, entry: Candidate) -> list[str]:
    changed = "CHANGED since a study that you approved: check it with its operator"
    notes = dict.fromkeys(Approvals(config).changed_identities(entry), changed)
    notes[config.name] = "(this silo)"
    members = entry.proposal.members.items()
    return [f"{fingerprint(key)}  {name}  {notes.get(name, '')}".rstrip() for name, key in members]


def _analyses(plan: Plan) -> list[tuple[str, list[str]]]:
    facts = []
    for name, method in plan.methods.items():
        given = method.analysis.stated()
        lines = [f"{name}: {_short(given['model'])}"]
        lines += [
            f"only rows where {c}: {_short(rule)}" for c, rule in given.get("where", {}).items()
        ]
        lines += [f"training: {_short(given['training'])}"] if given.get("training") else []
        leaves = [
            f"{sum.reveals} (up to {sum.times}x, over {plan.fewest(sum)} or more silos)"
            for sum in plan.sums_of(name)
        ]
        facts += [("Analysis", lines), ("What leaves", ["masked, and read only as sums:", *leaves])]
    return facts


def in_words(config: SiloConfig, entry: Candidate) -> list[tuple[str, list[str]]]:
    """Headings, each with its lines."""
    study, decision, approvals = entry.study, entry.decision, Approvals(config)
    status = approvals.status(entry.id, entry.proposal, study)
    if status == "approved" and decision is None:
        status = "approved in advance, by this silo's policy"
    elif status == "approved" and decision and decision.expires:
        status += f" until {datetime.fromtimestamp(decision.expires):%Y-%m-%d %H:%M}"
        status += f", for {decision.runs} run(s)" if decision.runs else ""
    elif status == "waiting":
        status += f" for you: `{approval_command(study, config.file.name)}`, or `reject`"
        status += ". Your earlier approval did not accept the risk below." * bool(decision)
    held_out = f", {study.holdout:.0%} held out for testing" if study.holdout else ""
    facts = [
        ("Study", [f"{study.name}  (id {entry.id[:ID_DIGITS]})"]),
        ("Status", [status]),
        ("Purpose", [" ".join(study.purpose.split()) or "none given"]),
        ("Table", [study.table + held_out]),
        ("Members", _members(config, entry)),
    ]
    try:
        plan = allowed_plan(config, study, len(entry.proposal.members))
    except CosiloError as error:
        return [*facts, ("Refused", [str(error)])]
    facts += [("Columns", [", ".join(plan.columns())]), *_analyses(plan)]
    if config.policy.share_scores and study.privacy is None:
        facts.append(("Also leaves", ["this silo's own scores, unmasked (share_scores)"]))
    protection = "No noise is added, so sums and the model can reveal something about rows."
    if study.privacy:
        protection = guarantee(study.privacy, study.privacy.epsilon)
    when = "when the coordinator starts it"
    if rule := study.schedule:
        timed = (
            f"cron {rule.cron!r} ({rule.timezone})" if rule.cron else f"every {rule.interval:g} s"
        )
        when = f"{timed}, and {when}"
    often = f"{when}; at most {runs_a_day(study)} runs a day"
    dangers = [f"{key}: {text}" for key, text in risks(study).items()]
    dangers += [f"The reason given for the waiver: {study.waive!r}"] if study.waive else []
    return [*facts, ("Privacy", [protection]), ("How often", [often]), ("Risk", dangers)]
