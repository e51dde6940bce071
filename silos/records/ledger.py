"""What a table's patients have given away over all runs, and the budget that limits it.

Runs are chosen after seeing earlier results. Stopping before their summed cost passes a fixed
limit is valid even so: Feldman and Zrnic, "Individual Privacy Accounting via a Rényi Filter"
(NeurIPS 2021).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field

from ...core.atomic import private_folder
from ...core.errors import CosiloError
from ...core.record import Record
from ...privacy.accounting import Release, allowance, epsilon_at, patient_cost
from ..config import SiloConfig
from ..source import Budget
from .audit import AuditLog

_CHARGED = "charged the budget"
DEFAULT_DELTA = 1e-5  # at which a table without a budget shows what it has spent


class _Charge(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    time: datetime
    table: str
    run: str
    study: str
    cost: float = Field(gt=0)


class _Book(Record):
    charges: list[_Charge]


@dataclass(frozen=True)
class Spending:
    """One run, with any sums that it computed again."""

    time: datetime
    run: str
    study: str
    epsilon: float  # of this run alone


@dataclass(frozen=True)
class Statement:
    budget: Budget | None
    spent: float  # the epsilon of all entries together, which is less than the sum of theirs
    delta: float  # at which every epsilon here is measured
    entries: list[Spending]


class Ledger:
    def __init__(self, config: SiloConfig, table: str) -> None:
        self.table = table
        self.budget = config.tables[table].budget
        self.file, self._audit = config.home / "ledger.json", AuditLog(config.home)

    def check(self, releases: Sequence[Release]) -> None:
        """Refuse a run that the budget cannot pay for. No releases means no `[privacy]`."""
        if self.budget is not None or releases:
            self._check(self._read(), releases)

    def charge(self, run: str, study: str, releases: Sequence[Release]) -> None:
        """Check, and record on disk. Only then may the releases leave."""
        if self.budget is None and not releases:
            return
        with FileLock(private_folder(self.file.parent) / "ledger.lock"):
            book = self._read()
            self._check(book, releases)
            if cost := patient_cost(releases):
                now = datetime.now(UTC)
                charge = _Charge(time=now, table=self.table, run=run, study=study, cost=cost)
                book.charges.append(charge)
                self._audit.append(_CHARGED, charge=charge.model_dump(mode="json"))
                book.write(self.file)

    def runs_left(self, releases: Sequence[Release]) -> int | None:
        """How many more such runs the budget allows, or None without a budget."""
        if self.budget is None:
            return None
        left = allowance(self.budget.epsilon, self.budget.delta) - self._spent(self._read())
        cost = patient_cost(releases)
        return max(0, math.floor(left / cost)) if cost else 0

    def statement(self) -> Statement:
        book = self._read()
        delta = self.budget.delta if self.budget else DEFAULT_DELTA
        runs: dict[tuple[str, str], list[_Charge]] = {}
        for charge in book.charges:
            if charge.table == self.table:
                runs.setdefault((charge.run, charge.study), []).append(charge)
        entries = [
            Spending(charges[0].time, run, study, epsilon_at(sum(c.cost for c in charges), delta))
            for (run, study), charges in runs.items()
        ]
        return Statement(self.budget, epsilon_at(self._spent(book), delta), delta, entries)

    def _spent(self, book: _Book) -> float:
        return math.fsum(charge.cost for charge in book.charges if charge.table == self.table)

    def _check(self, book: _Book, releases: Sequence[Release]) -> None:
        budget, spent, cost = self.budget, self._spent(book), patient_cost(releases)
        if budget is None:
            return
        if not cost:
            raise CosiloError(
                f"Table {self.table!r} has a privacy budget, so it takes only studies with "
                "[privacy]. Add that section, with epsilon, delta and bounds."
            )
        if spent + cost > allowance(budget.epsilon, budget.delta):
            raise CosiloError(
                f"The privacy budget of table {self.table!r} cannot pay for this run: it allows "
                f"epsilon {budget.epsilon:g} at delta {budget.delta:g}, "
                f"{epsilon_at(spent, budget.delta):.3f} is spent, and the run would bring that to "
                f"{epsilon_at(spent + cost, budget.delta):.3f}. Lower the study's epsilon, or ask "
                "the silo's operator to raise the budget."
            )

    def _read(self) -> _Book:
        """A ledger that was lost, or restored from an older copy, is made whole from the log."""
        book = self._read_file()
        logged = [_Charge.model_validate(entry["charge"]) for entry in self._audit.find(_CHARGED)]
        known = {(charge.time, charge.run) for charge in book.charges}
        book.charges += [charge for charge in logged if (charge.time, charge.run) not in known]
        return book

    def _read_file(self) -> _Book:
        try:
            return _Book.read(self.file) or _Book(charges=[])
        except (CosiloError, OSError):
            raise CosiloError(
                f"The silo's privacy ledger ({self.file.name} in its .cosilo folder) cannot be "
                "read: it is damaged, or a newer cosilo wrote it. Restore it from a backup, or "
                "upgrade. Deleting it would forget what has been spent."
            ) from None
