"""What is wrong with a silo's tables or its connection, told to its own operator in full."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from ..core.errors import CosiloError, DataError
from ..learning.method.study import Study
from ..learning.plan import Plan
from . import messages as m
from .approval.policy import allowed_plan
from .config import SiloConfig
from .network.link import NETWORK_ERRORS
from .network.membership import Membership
from .records.ledger import Ledger
from .run.reading import read_rows
from .tables.codings import codings
from .tables.rows import inspect_table

_DIAL_SECONDS = 5

_Findings = Iterator[tuple[bool, str]]  # whether each is in order, and what was found


def _table(config: SiloConfig, name: str) -> _Findings:
    columns, rows = inspect_table(config, name)
    yield True, f"{rows:,} rows; columns: {', '.join(columns[:60])}{', ...' * (len(columns) > 60)}"


def _in_full(error: CosiloError) -> str:
    return f"{error} {error.detail if isinstance(error, DataError) else ''}".strip()


class _Tolerated:
    """The faults that `[privacy]` keeps from the coordinator: the first of each kind."""

    def __init__(self) -> None:
        self.lines: dict[str, str] = {}

    def __call__(self, fault: DataError, instead: str) -> None:
        self.lines.setdefault(
            str(fault), f"{_in_full(fault)} With [privacy] the study goes on. {instead}"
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
        return [f"This silo will refuse the study. {_in_full(error)}"]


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


def _connection(config: SiloConfig) -> str:
    membership = Membership(config)
    if not membership.joined:
        return "not joined yet; that takes an invitation and `cosilo silo join`"
    with closing(membership.link(_DIAL_SECONDS)) as link:
        try:
            link.call("/hello", m.Hello(tables=list(config.tables)))
        except NETWORK_ERRORS as error:
            raise CosiloError(link.explain(error)) from None
    return f"reached {link.address}" + (f" through {link.proxy}" if link.proxy else "")


def diagnose(
    config: SiloConfig, studies: list[tuple[Study, int | None]]
) -> Iterator[tuple[str, bool, str]]:
    """For each check: what was checked, whether it passed, and what was found."""
    checks: list[tuple[str, Callable[[], _Findings]]] = [
        *((f"table {name}", partial(_table, config, name)) for name in config.tables),
        *((f"study {s.name}", partial(_study, config, s, silos)) for s, silos in studies),
        ("hub", lambda: iter([(True, _connection(config))])),
    ]
    for what, check in checks:
        try:
            yield from ((what, passed, text) for passed, text in check())
        except CosiloError as error:
            yield what, False, _in_full(error)
