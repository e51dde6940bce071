"""`cosilo silo`: what an institution's operator types. None of it loads Prefect or MLflow."""

import json
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.errors import CosiloError
from ..core.logs import stamped
from ..terminal import say, say_if_possible, say_table
from .arguments import Json, Out, RowsFile, SiloFile, StudyName, name_of, silo_config

if TYPE_CHECKING:
    from ..silos.approval.approvals import Approvals, Candidate
    from ..silos.config import SiloConfig

app = typer.Typer(help="Take part as an institution, and stay in control.", no_args_is_help=True)

# Keys of an audit entry that its line begins with, or that only --json shows.
_NOT_FACTS = "time", "event", "format", "previous", "state", "parts", "computed", "kept", "carried"


def _approvals(config: "SiloConfig") -> "Approvals":
    from ..silos.approval.approvals import Approvals

    return Approvals(config)


def _proposed(config: "SiloConfig", study: str) -> list["Candidate"]:
    """The proposals of a study, given its name, its id or, to be sure of the content, its file."""
    from ..studies import load_study

    if not study.endswith(".toml"):
        return _approvals(config).find(study)
    wanted = load_study(Path(study))
    if same := [entry for entry in _approvals(config).find(wanted.name) if entry.study == wanted]:
        return same
    raise CosiloError(
        f"The proposed study differs from {study}. Read it: `cosilo silo studies {config.file}`."
    )


def _subject(entry: "Candidate") -> str:
    return "every study of the protocol " * entry.study.under_protocol + entry.names[-1]


def _show(config: "SiloConfig", entry: "Candidate", deciding: bool = False) -> None:
    from ..silos.approval.quoting import laid_out
    from ..silos.approval.screen import in_words
    from ..silos.diagnosis import private_faults

    _approvals(config).mark_seen(entry)
    deciding |= entry.status == "waiting"  # or else reading the table is not worth the wait
    facts = in_words(config, entry, lambda plan: private_faults(config, plan) if deciding else [])
    say("\n".join(laid_out(facts, shutil.get_terminal_size().columns)) + "\n")


@app.command()
def join(silo: SiloFile, token: Annotated[str, typer.Argument(help="The invitation.")]) -> None:
    """Make this silo's keys, and get its certificate from the hub."""
    from ..silos.messages import Token
    from ..silos.network.membership import Membership
    from ..silos.records.keys import own_fingerprint

    config = silo_config(silo)
    Membership(config).join(Token.parse(token))
    say(f"Joined as {config.name}, with the fingerprint {own_fingerprint(config)}.")
    say(f"Give that to the other silos' operators directly. Next: cosilo silo serve {silo}")


@app.command()
def serve(silo: SiloFile) -> None:
    """Stay connected to the hub, and take part in approved studies."""
    from ..silos.network.serve import serve

    with suppress(KeyboardInterrupt):
        serve(silo_config(silo), lambda text: say_if_possible(stamped(text)))


@app.command()
def check(
    silo: SiloFile,
    study: Annotated[
        str | None, typer.Argument(help="A study's name or file. Default: all that are proposed.")
    ] = None,
) -> None:
    """Explain what is wrong with this silo's file, tables or connection."""
    from ..learning.method.study import Study
    from ..silos.diagnosis import diagnose
    from ..studies import load_study

    config = silo_config(silo)
    studies: list[tuple[Study, int | None]]
    if study and study.endswith(".toml"):
        studies = [(load_study(Path(study)), None)]
    else:
        listed = _approvals(config).find(study) if study else _approvals(config).all()
        latest = {entry.study.name: entry for entry in listed if entry.status != "rejected"}
        studies = [(entry.study, len(entry.proposal.members)) for entry in latest.values()]
    failed = []
    for what, passed, text in diagnose(config, studies):
        say(f"{'ok' if passed else 'FAULT':<7}{what}: {text}")
        failed += [] if passed else [what]
    if failed:
        raise CosiloError(
            f"Not in order: {', '.join(dict.fromkeys(failed))}. The causes are above."
        )


@app.command()
def studies(silo: SiloFile) -> None:
    """Show in plain words each study that has been proposed, and what ran under each protocol."""
    from ..silos.approval.approvals import approval_of

    config = silo_config(silo)
    listed = {approval_of(entry.id): entry for entry in _approvals(config).all()}
    for entry in listed.values():
        _show(config, entry)
    for fault in (faults := _approvals(config).faults()):
        say(fault)
    if not (listed or faults):
        say("No study has been proposed to this silo yet.")


@app.command()
def approve(
    silo: SiloFile,
    study: StudyName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    days: Annotated[float, typer.Option(min=0, max=3650, help="When it expires.")] = 365,
    runs: Annotated[int | None, typer.Option(min=1, help="The most runs in all.")] = None,
    accept_risk: Annotated[
        bool, typer.Option("--accept-risk", help="Accept that it can reveal single patients.")
    ] = False,
) -> None:
    """Approve the latest proposal of a study, with its members."""
    from ..learning.method.risks import risks_to_accept
    from ..silos.approval.approvals import require_consent

    config = silo_config(silo)
    entry = _proposed(config, study)[-1]
    surprise = _approvals(config).is_a_surprise(entry)
    _show(config, entry, deciding=True)
    if yes and surprise:
        raise CosiloError(
            "This is not the proposal, or these are not the identities, that you saw before. "
            "Nothing was approved. Check the above, then give the same command again."
        )
    require_consent(entry.study, accept_risk)
    if not yes:
        question = "Do the fingerprints match those that the other operators gave you? Approve"
        if not typer.confirm(question):
            raise CosiloError("Nothing was approved.")
    _approvals(config).approve(entry, days, runs, accept_risk)
    say(f"Approved {_subject(entry)} for {days:g} days.")
    if not accept_risk and (risky := risks_to_accept(entry.study)):
        say(f"Analyses of kind {', '.join(risky)} wait until you approve with --accept-risk.")


@app.command()
def reject(silo: SiloFile, study: StudyName) -> None:
    """Reject a study, or withdraw its approval. A run under way stops at its next step."""
    config, name, found = silo_config(silo), name_of(study), []
    with suppress(CosiloError) if _approvals(config).reject_unreadable(name) else nullcontext():
        found = _proposed(config, study)
    for entry in found:
        _approvals(config).reject(entry)
    say(f"Rejected {' and '.join(dict.fromkeys(map(_subject, found))) or name}.")


@app.command()
def confirm(
    silo: SiloFile, study: Annotated[str, typer.Argument(help="The study's name.")]
) -> None:
    """Let a study go on with a table that has shrunk sharply since it last ran."""
    from ..silos.records import sizes

    size = sizes.confirm(silo_config(silo), study)
    say(f"Confirmed: {study} may use {size.found:,} rows of {size.table}, down from {size.rows:,}.")


@app.command()
def budget(silo: SiloFile) -> None:
    """Show the privacy that each table has spent, and what it may still spend."""
    from ..silos.records.ledger import Ledger

    config = silo_config(silo)
    for table in config.tables:
        found = Ledger(config, table).statement()
        limit = f"of a budget of {found.budget.epsilon:g}" if found.budget else "with no budget"
        say(f"{table}: epsilon {found.spent:.4g} spent {limit}, at delta {found.delta:g}")
        rows = [(f"{e.time:%Y-%m-%d %H:%M}", e.study, e.run, e.epsilon) for e in found.entries]
        if rows:
            say_table(["time (UTC)", "study", "run", "epsilon alone"], rows)


@app.command()
def log(
    silo: SiloFile,
    as_json: Json = False,
    archive: Annotated[
        list[Path] | None,
        typer.Option(exists=True, dir_okay=False, help="Begin with these archives, oldest first."),
    ] = None,
) -> None:
    """Show the audit log, and verify its chain of hashes."""
    from ..silos.records.audit import AuditLog

    entries = AuditLog(silo_config(silo).home).verified(archive or ())
    if as_json:
        print(json.dumps({"entries": list(entries)}))
        return
    count = 0
    for count, entry in enumerate(entries, 1):
        facts = " ".join(f"{k}={json.dumps(v)}" for k, v in entry.items() if k not in _NOT_FACTS)
        say(f"{count:>5} {entry['time']} {entry['event']}: {facts}")
    say(f"The log is intact: {count} entries verified.")


@app.command()
def predict(silo: SiloFile, study: StudyName, file: RowsFile, out: Out = None) -> None:
    """Predict each row of a file, with the model that this silo received."""
    from ..silos.run.models import received
    from ..silos.tables.prediction import predict_file
    from ..silos.tables.read import files_of
    from .output import check_out, write_predictions

    check_out(out, file)
    config = silo_config(silo)
    found = received(config, study)
    source = config.tables.get(found.study.table)
    files = files_of(config.folder, source.files) if source and source.files else None
    write_predictions(predict_file(found.model, file, source, files), out)


@app.command()
def compare(silo: SiloFile, study: StudyName, json: Json = False) -> None:
    """Did we gain? Score the federated model against one trained on this silo's rows alone."""
    from ..silos.run.models import compare
    from .output import print_json

    scores, assays = compare(silo_config(silo), study)
    if json:
        print_json(scores | ({"assays": assays} if assays else {}))
        return
    names = dict.fromkeys(key.partition("_")[2] for key in scores if "silo_mean" not in key)
    say("On this silo's held-out rows. A loss or error is better lower, and the rest higher.")
    rows = ([name, scores.get(f"federated_{name}"), scores.get(f"alone_{name}")] for name in names)
    say_table(["metric", "federated", "alone"], rows)
    if assays:
        say("\nEach assay with enough held-out labels. A gain above 0 favours the federated model.")
        say_table([*assays[0]], ([*row.values()] for row in assays))
