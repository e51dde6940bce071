"""What is wrong with a silo's tables or its connection, told to its own operator in full."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from ..core.errors import CosiloError, DataError
from ..learning.method.study import Study
from . import messages as m
from .approval.policy import allowed_plan
from .config import SiloConfig
from .network.link import NETWORK_ERRORS
from .network.membership import Membership
from .records.ledger import Ledger
from .run.reading import read_rows
from .tables.rows import inspect_table

_DIAL_SECONDS = 5


def _table(config: SiloConfig, name: str) -> str:
    columns, rows = inspect_table(config, name)
    return f"{rows:,} rows; columns: {', '.join(columns[:60])}{', ...' * (len(columns) > 60)}"


def _study(config: SiloConfig, study: Study, silos: int | None) -> str:
    guess = len(study.silos or ()) or max(study.training.quorum or 0, config.policy.min_silos, 2)
    plan = allowed_plan(config, study, silos or guess)
    Ledger(config, study.table).check(plan.releases())
    return "; ".join(
        f"{name}: "
        * bool(study.analyses)
        + f"{rows.train.height:,} training rows, {rows.test.height:,} held out, "
        f"{rows.dropped:,} incomplete"
        for name, rows in read_rows(config, plan).items()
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
    checks: list[tuple[str, Callable[[], str]]] = [
        *((f"table {name}", partial(_table, config, name)) for name in config.tables),
        *((f"study {s.name}", partial(_study, config, s, silos)) for s, silos in studies),
        ("hub", partial(_connection, config)),
    ]
    for what, check in checks:
        try:
            yield what, True, check()
        except CosiloError as error:
            yield what, False, f"{error} {error.detail if isinstance(error, DataError) else ''}"
