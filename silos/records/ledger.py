"""What a table's patients have given away over all runs, and the budget that limits it.

A charge counts for every table that may hold the patients it was made on, and a budget limits every
such table. So neither goes by the name of a table or of the silo.

Runs are chosen after seeing earlier results. Stopping before their summed cost passes a fixed
limit is valid even so: Feldman and Zrnic, "Individual Privacy Accounting via a Rényi Filter"
(NeurIPS 2021).
"""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field

from ...core.atomic import private_folder
from ...core.errors import CosiloError
from ...core.record import Record
from ...privacy.accounting import Release, allowance, epsilon_at, patient_cost
from ..config import SiloConfig
from ..source import Budget, Source
from ..tables.overlap import same_patients, same_place
from .audit import AuditLog

_FILE, _CHARGED = "ledger.json", "charged the budget"
DEFAULT_DELTA = 1e-5  # at which a table without a budget shows what it has spent


class _Charge(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    time: datetime
    table: str
    run: str
    study: str
    cost: float = Field(gt=0)
    source: Source | None = None  # where the table was; format 1 did not record it


class _Book(Record):
    format: int = 2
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
        self.config, self.table, self.source = config, table, config.tables[table]
        self.file = config.home / _FILE

    def check(self, releases: Sequence[Release]) -> None:
        """Refuse a run that a budget cannot pay for. No releases means no `[privacy]`."""
        if releases:
            _charges(self.config.home)  # a damaged ledger stops the run before it opens
        for table, budget in self._budgets().items():
            self._check(table, budget, patient_cost(releases))

    def charge(self, run: str, study: str, releases: Sequence[Release]) -> None:
        """Check, and record on disk. Only then may the releases leave."""
        if not (cost := patient_cost(releases)):
            self.check(releases)
            return
        with FileLock(private_folder(self.file.parent) / "ledger.lock"):
            self.check(releases)
            now, table, source = datetime.now(UTC), self.table, self.source
            charge = _Charge(time=now, table=table, run=run, study=study, cost=cost, source=source)
            book = _Book(charges=[*_charges(self.config.home), charge])
            entry = charge.model_dump(mode="json", exclude_defaults=True)
            AuditLog(self.config.home).append(_CHARGED, charge=entry)
            book.write(self.file)

    def runs_left(self, releases: Sequence[Release]) -> int | None:
        """How many more such runs the budgets allow, or None without one."""
        left = [allowance(b.epsilon, b.delta) - self._spent(t) for t, b in self._budgets().items()]
        if not left:
            return None
        cost = patient_cost(releases)
        return max(0, math.floor(min(left) / cost)) if cost else 0

    def outspends_approval(self, runs: Collection[str], releases: Sequence[Release]) -> bool:
        """Without a budget: whether these runs and one more would together pass `max_epsilon`."""
        if not (runs and releases) or self._budgets():
            return False
        spent = math.fsum(charge.cost for charge in self._charged(self.table) if charge.run in runs)
        most = allowance(self.config.policy.max_epsilon, DEFAULT_DELTA)
        return spent + patient_cost(releases) > most

    def statement(self) -> Statement:
        budgets = self._budgets()
        budget = self.source.budget or min(budgets.values(), key=lambda b: b.epsilon, default=None)
        delta = budget.delta if budget else DEFAULT_DELTA
        runs: dict[tuple[str, str], list[_Charge]] = {}
        for charge in self._charged(self.table):
            runs.setdefault((charge.run, charge.study), []).append(charge)
        entries = [
            Spending(charges[0].time, run, study, epsilon_at(sum(c.cost for c in charges), delta))
            for (run, study), charges in runs.items()
        ]
        return Statement(budget, epsilon_at(self._spent(self.table), delta), delta, entries)

    def _budgets(self) -> dict[str, Budget]:
        """Those that hold for this table's patients, by the table that has each."""
        return {
            table: source.budget
            for table, source in self.config.tables.items()
            if source.budget and same_patients(self.config.folder, source, self.source)
        }

    def _charged(self, table: str) -> list[_Charge]:
        """What was spent on that table's patients, under any name."""
        config, source = self.config, self.config.tables[table]

        def counts(charge: _Charge) -> bool:
            then = charge.source or config.tables.get(charge.table)
            return then is None or same_patients(config.folder, then, source)

        found = [c for c in _charges(config.home) if c.table == table or counts(c)]
        homes = [home for home in config.home.parent.glob("*/") if home != config.home]
        neighbours = _silos_in(config.folder) if homes else set()
        for home in homes:
            if home.name not in neighbours:  # this silo may have had that name
                found += filter(counts, _charges(home))
                continue
            with suppress(CosiloError, OSError):  # another silo, which answers for its own ledger
                charges, folder = _written(home), config.folder
                found += [c for c in charges if c.source and same_place(folder, c.source, source)]
        # A copy of the silo's folder under its new name holds the same charges.
        return sorted({(c.time, c.run): c for c in found}.values(), key=lambda c: c.time)

    def _spent(self, table: str) -> float:
        return math.fsum(charge.cost for charge in self._charged(table))

    def _check(self, table: str, budget: Budget, cost: float) -> None:
        shared = (
            f" Table {self.table!r} may hold the same patients, and so shares that budget. If it "
            "holds none of them, the operator can set other_patients = true for it."
        ) * (table != self.table)
        if not cost:
            raise CosiloError(
                f"Table {table!r} has a privacy budget, so it takes only studies with "
                f"[privacy]. Add that section, with epsilon, delta and bounds.{shared}"
            )
        if (spent := self._spent(table)) + cost > allowance(budget.epsilon, budget.delta):
            raise CosiloError(
                f"The privacy budget of table {table!r} cannot pay for this run: it allows "
                f"epsilon {budget.epsilon:g} at delta {budget.delta:g}, "
                f"{epsilon_at(spent, budget.delta):.3f} is spent, and the run would bring that to "
                f"{epsilon_at(spent + cost, budget.delta):.3f}. Lower the study's epsilon, or ask "
                f"the silo's operator to raise the budget.{shared}"
            )


def _silos_in(folder: Path) -> set[str]:
    names = set()
    for file in folder.glob("*.toml"):
        with suppress(CosiloError):
            names.add(SiloConfig.load(file).name)
    return names


def _charges(home: Path) -> list[_Charge]:
    """A ledger that was lost, or restored from an older copy, is made whole from the log."""
    charges = _written(home)
    logged = [_Charge.model_validate(entry["charge"]) for entry in AuditLog(home).find(_CHARGED)]
    known = {(charge.time, charge.run) for charge in charges}
    return charges + [charge for charge in logged if (charge.time, charge.run) not in known]


def _written(home: Path) -> list[_Charge]:
    try:
        return book.charges if (book := _Book.read(home / _FILE)) else []
    except (CosiloError, OSError):
        raise CosiloError(
            f"The silo's privacy ledger (.cosilo/{home.name}/{_FILE}) cannot be read: it is "
            "damaged, or a newer cosilo wrote it. Restore it from a backup, or upgrade. Deleting "
            "it would forget what has been spent."
        ) from None
