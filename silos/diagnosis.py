"""What is wrong with a silo's tables or its connection, told to its own operator in full."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial

from ..core.atomic import private_folder
from ..core.disk import cannot_write, in_words
from ..core.errors import CosiloError, DataError, in_full, lacks
from ..core.settings import suggestion
from ..learning.method.kinds import KINDS
from ..learning.method.study import Study
from ..learning.plan import Plan
from .approval.approvals import Approvals, Candidate
from .approval.policy import allowed_plan
from .approval.standing import standing
from .config import SiloConfig
from .network.link import NETWORK_ERRORS
from .network.membership import Membership, clock_fault
from .network.serve import is_serving
from .records import keys, sizes
from .records.audit import AuditLog
from .records.journal import RunRecord, run_folder
from .records.ledger import Ledger
from .run.reading import read_rows
from .tables.codings import codings
from .tables.rows import inspect_table

_DIAL_SECONDS = 5

_Findings = Iterator[tuple[bool, str]]  # whether each is in order, and what was found


def _table(config: SiloConfig, name: str) -> _Findings:
    columns, rows = inspect_table(config, name)
    yield True, f"{rows:,} rows; columns: {', '.join(columns[:60])}{', ...' * (len(columns) > 60)}"


class _Tolerated:
    """The faults that `[privacy]` keeps from the coordinator: the first of each kind."""

    def __init__(self) -> None:
        self.lines: dict[str, str] = {}

    def __call__(self, fault: DataError, instead: str) -> None:
        self.lines.setdefault(
            str(fault), f"{in_full(fault)} With [privacy] the study goes on. {instead}"
        )


def private_faults(config: SiloConfig, plan: Plan) -> list[str]:
    """What an operator must know of the table before approving a study with `[privacy]`.

    The lines quote cells, and so must stay in the silo. There are none for any other study.
    """
    if plan.study.privacy is None:
        return []
    try:
        read_rows(config, plan, found := _Tolerated(), only_checks=True)
        return [*found.lines.values(), *codings(config, plan)]
    except CosiloError as error:
        return [f"This silo will refuse the study. {in_full(error)}"]


def _study(config: SiloConfig, study: Study, silos: int | None) -> _Findings:
    guess = len(study.silos or ()) or max(study.training.quorum or 0, config.policy.min_silos, 2)
    plan = allowed_plan(config, study, silos or guess)
    Ledger(config, study.table).check(plan.releases())
    analyses = read_rows(config, plan, found := _Tolerated(), only_checks=True)
    yield from ((False, line) for line in found.lines.values())
    yield from ((True, line) for line in (codings(config, plan) if study.privacy else ()))
    yield (
        True,
        "; ".join(
            f"{name}: "
            * bool(study.analyses)
            + f"{rows.train.height:,} training rows, {rows.test.height:,} held out, "
            f"{rows.dropped:,} incomplete"
            for name, rows in analyses.items()
        ),
    )


def _connection(config: SiloConfig) -> _Findings:
    membership = Membership(config)
    if not membership.joined:
        yield True, "not joined yet; that takes an invitation and `cosilo silo join`"
        return
    with closing(membership.link(_DIAL_SECONDS)) as link:
        try:
            skew = membership.greet(link, list(config.tables))
        except NETWORK_ERRORS as error:
            raise CosiloError(link.explain(error)) from None
    route = f" through {link.proxy}" if link.proxy else ""
    yield True, f"reached {link.address}{route}; certificate until {membership.expiry():%Y-%m-%d}"
    if fault := clock_fault(skew):
        yield False, fault


def _identity(config: SiloConfig) -> _Findings:
    yield True, f"fingerprint {keys.own_fingerprint(config)}"


def _policy(config: SiloConfig) -> _Findings:
    """Entries that can match nothing. They only narrow the policy, so the silo still serves."""
    policy = config.policy
    for kind in (kind for kind in policy.kinds or () if kind not in KINDS):
        yield False, f"`kinds` has the unknown kind {kind!r}; {suggestion(kind, KINDS)}"
    for name, mark in policy.auto_approve.members.items() if policy.auto_approve else ():
        if not re.fullmatch(r"([0-9a-f]{4}-){7}[0-9a-f]{4}", mark):
            form = "eight groups of four digits and small letters, joined by hyphens"
            yield False, f"`auto_approve` has no fingerprint for {name}. Write {form}."


def _records(config: SiloConfig) -> _Findings:
    runs = RunRecord.survey(run_folder(config.home, ""), "*/run.json")[1].values()
    faults = [cannot_write(private_folder(config.home)), *Approvals(config).faults(), *runs]
    yield from ((False, fault) for fault in faults if fault)


def _log(config: SiloConfig) -> _Findings:
    yield True, f"{sum(1 for _ in AuditLog(config.home).verified()):,} entries verified"


def diagnose(
    config: SiloConfig, studies: list[tuple[Study, int | None]]
) -> Iterator[tuple[str, bool, str]]:
    """For each check: what was checked, whether it passed, and what was found."""
    checks: list[tuple[str, Callable[[], _Findings]]] = [
        (f"silo {config.name}", partial(_identity, config)),
        ("policy", partial(_policy, config)),
        ("records", partial(_records, config)),
        ("audit log", partial(_log, config)),
        *((f"table {name}", partial(_table, config, name)) for name in config.tables),
        *((f"study {s.name}", partial(_study, config, s, silos)) for s, silos in studies),
        ("hub", partial(_connection, config)),
    ]
    return _results(checks)


def _results(
    checks: Iterable[tuple[str, Callable[[], _Findings]]],
) -> Iterator[tuple[str, bool, str]]:
    for what, check in checks:
        try:
            yield from ((what, passed, text) for passed, text in check())
        except CosiloError as error:
            yield what, False, in_full(error)
        except ModuleNotFoundError as error:
            yield what, False, lacks(error.name)
        except OSError as error:
            yield what, False, in_words(error)


def _is_suspended(config: SiloConfig, entry: Candidate) -> bool:
    return entry.study.under_protocol and standing(config.home, entry.id, entry.decision).suspended


def vital_signs(config: SiloConfig) -> Iterator[tuple[int, str]]:
    """Checks that read no table, by level: 0 is in order, 1 awaits the operator, 2 fails."""
    running = is_serving(config.home)
    yield 2 * (not running), f"`cosilo silo serve` is {'' if running else 'not '}running"
    for what, passed, text in _results(
        (what, partial(check, config))
        for what, check in (("keys", _identity), ("records", _records), ("hub", _connection))
    ):
        yield 2 * (not passed), f"{what}: {text}"
    approvals = Approvals(config)
    for name, entry in {entry.study.name: entry for entry in approvals.all()}.items():
        with suppress(CosiloError):
            status = approvals.status(entry.id, entry.proposal, entry.study)
            if status in ("waiting", "expired"):
                state = "it awaits approval" if status == "waiting" else "its approval has expired"
            elif status == "approved" and _is_suspended(config, entry):
                state = "its protocol is suspended"
            else:
                continue
            yield 1, f"study {name}: {state}. Read it: `cosilo silo studies {config.file}`."
    try:
        for name in sizes.held_back(config):
            yield 1, f"study {name}: its table has shrunk. See `cosilo silo check {config.file}`."
    except CosiloError as error:
        yield 2, f"records: {error}"
