"""A silo's side of the test: its products of Z, its verdicts, and whom it leaves out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from ...core.arrays import under
from ...privacy.identity import Violation
from ..cells.columns import ROW, UNIT
from ..features.follow_up import FollowUpOptions
from ..method import Array, Arrays, Method, Rows
from ..method.rules import Reported
from .coordinates import Coordinates, protected
from .exposure import Exposure
from .layout import STAGES, Layout, unpacked
from .memory import Entry, Memory
from .published import Published, Role
from .spans import Root, triangle
from .summands import summands

_UNDRAWN = "undrawn"  # in place of a stage, in the key of patients whose values are not to be drawn


def tested(methods: Mapping[str, Method]) -> dict[int, Method]:
    """The analyses that the test covers, by their place."""
    return {i: m for i, m in enumerate(methods.values()) if m.leverage_tested and m.agreed.checks}


def draws_curves(method: Method) -> bool:
    return not method.fits and any(isinstance(rule, Reported) for rule in method.rules())


def _parts_silos(method: Method) -> bool:
    """Whether each silo's rows are summed in a way of their own, as with site intercepts.

    A Cox model does not count, since it only compares patients, and a lone one is in no sum.
    """
    validation = method.analysis.validation
    by_silo = getattr(method.options, "site", None) or (validation and validation.folds == "silo")
    return bool(by_silo) and not isinstance(method.options, FollowUpOptions)


class Archive:
    """Where a silo keeps what the test must remember. This one lasts as long as its process."""

    def __init__(self) -> None:
        self._memory, self._found = Memory(), dict[str, Array]()
        self._curves: dict[str, Arrays] = {}

    def releases(self) -> list[Published]:
        return list(self.memory().releases)

    def memory(self) -> Memory:
        return self._memory

    def remember(self, memory: Memory) -> None:
        self._memory = memory

    def curves(self, without: str) -> list[Arrays]:
        return [curve for key, curve in self._curves.items() if key != without]

    def remember_curve(self, key: str, curve: Arrays, alone: bool) -> None:
        """Stores a curve's cells. With `alone`, all earlier curves are forgotten."""
        self._curves = ({} if alone else self._curves) | {key: curve}

    def found(self) -> Arrays:
        """Whom each pass of this run has singled out."""
        return self._found

    def note(self, found: Arrays) -> None:
        self._found = found


@dataclass(frozen=True)
class Screened(Rows):
    """One `analysis`'s rows. The sums of a clearance have none, and go by the screening's."""

    screening: "Screening | None" = field(default=None, repr=False)
    analysis: str = ""


def screening_of(rows: Rows) -> "Screening":
    assert isinstance(rows, Screened) and rows.screening is not None
    return rows.screening


class Screening:
    """One silo's part in one run's clearance, pass by pass. `rows` are those still left in."""

    def __init__(
        self,
        run: str,
        methods: Mapping[str, Method],
        rows: Mapping[str, Rows],
        archive: Archive,
        waived: bool,
    ) -> None:
        self.archive, self._run, self.waived, self._all = archive, run, waived, rows
        self._tested = tested(methods)
        self._tabulates = [not method.fits for method in methods.values()]  # may draw curves
        self._draws = any(map(draws_curves, self._tested.values()))
        self._linked: Memory | None = None
        self._patients: Array | None = None
        self._released: Memory | None = None  # a rehearsal's archive does not keep it
        self._asked: tuple[bytes, list[Published], Memory] | None = None
        self._pass: int | None = -1
        self._found = np.zeros(0, np.int64)  # units; under a waiver, the memory's patients
        self.rows = rows

    def at(self, number: int | None) -> Screened:
        """Go on to a pass, without those whom earlier ones have found. None comes after all."""
        if number != self._pass:
            self._pass, self._asked = number, None
            earlier = {
                key: found
                for key, found in self.archive.found().items()
                if number is None or int(key.partition(".")[0]) < number
            }
            undrawn = [earlier.pop(key) for key in [*earlier] if key.endswith(_UNDRAWN)]
            found = np.unique(np.concatenate([self._found, *earlier.values()]))
            if len(found) > len(self._found) and not self.waived:
                self.rows = {name: rows.without(found) for name, rows in self._all.items()}
            if undrawn:
                units = np.concatenate(undrawn).tolist()
                self.rows = {name: replace(rows, undrawn=units) for name, rows in self.rows.items()}
            self._found, self._linked = found, None if number is None else self._linked
        silo = next(iter(self.rows.values())).silo
        return Screened(silo, pl.DataFrame(), pl.DataFrame(), screening=self)

    def cleared(self) -> Mapping[str, Rows]:
        """Each analysis's rows, once the passes are over."""
        self.at(None)
        return {
            name: Screened(**vars(rows), screening=self, analysis=name) if fine else rows
            for (name, rows), fine in zip(self.rows.items(), self._tabulates, strict=True)
        }

    def key(self, rows: Rows) -> str:
        """Names an analysis of this run."""
        assert isinstance(rows, Screened)
        return f"{self._run} {rows.analysis}"

    def patients(self) -> Array:
        """The memory's number for the patient of each row of the table."""
        if self._patients is None:
            memory = self._table()
            self._patients = memory.patients[memory.places]
        return self._patients

    def released(self) -> Memory:
        """Once the passes are over: the memory, with this run's release."""
        return self._released or self._table()

    def curves(self) -> list[Arrays]:
        return self.archive.curves(without="")

    def note_steps_clear(self) -> None:
        """Records that this pass's columns single nobody out beside the table's curves."""
        self.archive.note(self.archive.found() | {f"{self._pass}.steps": np.zeros(0, np.int64)})

    def _check_listed(self, releases: list[Published]) -> None:
        """Only under a waiver may the coordinator's list lack one of this silo's releases."""
        own = [release for release in self.archive.releases() if release.run != self._run]
        if (releases[-1].run, releases[-1].waived) != (self._run, self.waived):
            raise Violation("The coordinator misstated this run to the leverage test.")
        if not (self.waived or set(own) <= set(releases)):
            raise Violation(
                "The leverage test left out an earlier release of this table. Run the study again."
            )

    def _table(self) -> Memory:
        if self._linked is None:
            table = next(iter(self._all.values())).table
            assert table is not None
            tiers = [
                {column.name for column in method.sources(columns)}
                for method in self._tested.values()
                for columns in (method.columns(), method.features())
            ]
            self._linked = self.archive.memory().with_table(
                table, sorted(tiers, key=len, reverse=True)
            )
        return self._linked

    def _memory(self, shown: Arrays) -> tuple[list[Published], Memory]:
        """All releases, and the memory as it would be after this one."""
        found = under("findings", shown)
        asked = b"".join(a.tobytes() for _, a in sorted((found | {"": shown["releases"]}).items()))
        if self._asked is None:
            self._check_listed(releases := unpacked(shown["releases"]))
            rows, memory = list(self.rows.values()), self._table()
            new = [
                summand
                for i, method in self._tested.items()
                for summand in summands(method, under(str(i), found), rows[i])
            ]
            if releases[-1].roles != tuple(summand.role for summand in new):
                raise Violation("The coordinator misstated this study's sums to the leverage test.")
            earlier = {r: own for r, own in memory.releases.items() if r in releases[:-1]}
            exposed = np.union1d(memory.exposed, self._found) if self.waived else memory.exposed
            memory = replace(memory, releases=earlier, exposed=exposed)
            self._asked = asked, releases, memory.with_release(releases[-1], new)
        if asked != self._asked[0]:
            raise Violation("The coordinator changed the leverage test in the middle of a pass.")
        return self._asked[1:]

    def stage(self, stage: int, shown: Arrays) -> tuple[Memory, list[Entry | None], Layout]:
        releases, memory = self._memory(shown)
        layout = Layout(releases, stage)
        entries = memory.entries(releases)
        return memory, [entries[i] for i in np.flatnonzero(layout.taken)], layout

    def _require_clear(self, stages: int) -> None:
        keys = (f"{self._pass}.{stage}" for stage in (*range(stages), *[_UNDRAWN] * (stages > 0)))
        if any(key in self.archive.found() for key in keys):
            raise Violation("The coordinator went on although patients would be singled out.")

    def products(self, stage: int, shown: Arrays) -> Arrays:
        self._require_clear(stage)
        memory, entries, _ = self.stage(stage, shown)
        products = np.zeros((len(entries), len(entries)))
        for _, block in protected(memory, entries):
            block = (
                block @ shown["whitener"].reshape(products.shape) if "whitener" in shown else block
            )
            products += block.T @ block
        return {"products": triangle(products)}

    def _lone(self, memory: Memory) -> Array:
        """Whoever is this silo's only patient, where each silo is weighed in a way of its own. Set
        against sums in which all weigh alike, that gives the patient's values."""
        rows = list(self.rows.values())
        frames = (rows[i].train for i, method in self._tested.items() if _parts_silos(method))
        places = [frame[ROW][0] for frame in frames if frame[UNIT].n_unique() == 1]
        return np.setdiff1d(self.patients()[places], memory.exposed)

    def verdict(self, stage: int, shown: Arrays) -> Arrays:
        memory, entries, layout = self.stage(stage, shown)
        root, method = Root(shown["lengths"], shown["root"]), next(iter(self._tested.values()))
        exposure = Exposure(Coordinates(memory, entries, layout, root), method.agreed.min_cell)
        patients = exposure.patients
        isolated = exposure.silo.patients if exposure.silo and not self.waived else patients[:0]
        lone = self._lone(memory)
        patients = np.union1d(np.union1d(patients, isolated), lone)
        release = layout.releases[-1]
        own = zip(memory.releases[release], release.roles, strict=True)
        cohorts = [memory.cohorts[i] for i in {e.cohort for e, role in own if role != Role.FLOW}]
        used = np.logical_or.reduce(cohorts)[memory.places]
        whose, table = self.patients(), next(iter(self._all.values())).table
        assert table is not None
        leaving = np.isin(whose, patients) & used
        again = not self.waived and exposure.exposed_again()
        causes = np.zeros(len(layout.releases), np.int64)
        if len(patients) or again:
            causes[-1 if len(lone) else exposure.cause() if len(patients) else -2] = 1
            found = patients if self.waived else np.unique(table.units[leaving])
            self.archive.note(self.archive.found() | {f"{self._pass}.{stage}": found})
        undrawn = np.unique(table.units[np.isin(whose, exposure.undrawn) & (not self.waived)])
        if len(undrawn):
            self.archive.note(self.archive.found() | {f"{self._pass}.{_UNDRAWN}": undrawn})
        counts = {
            "undrawn": len(undrawn) > 0,
            "patients": pl.Series(table.units).filter(used).n_unique(),
            "left_out": len(self._found),
            "leaving": len(np.unique(table.units[leaving])),
            "isolated": len(isolated) > 0,
            "curves": len(self.curves()) > 0,
            "flow": not self.waived and exposure.flow_tells(),
        }
        return {name: np.array(count, np.int64) for name, count in counts.items()} | {
            "causes": causes
        }

    def commit(self, shown: Arrays) -> None:
        """Remember the release. Columns that earlier ones already span need no place."""
        if self._tested:
            self._require_clear(len(STAGES))
            releases, memory = self._memory(shown)
            self._check_listed(releases)
            *_, release = releases
            kept = np.flatnonzero(shown["kept"].reshape(len(release.roles)))
            is_tested = self.waived or f"{self._pass}.steps" in self.archive.found()
            if len(kept) and not is_tested and self.curves():
                raise Violation("The table's curves were left out of the test. Run it again.")
            entries = {r: own for r, own in memory.releases.items() if r != release}
            if len(kept) or release.grids:
                entries[release.with_columns(kept)] = [memory.releases[release][i] for i in kept]
            if list(entries) != self.archive.releases():
                self.archive.remember(memory.keeping(entries))
            self._released = memory.keeping(entries) if self._draws else None
