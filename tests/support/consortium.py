"""Studies on silos that remember their releases: on a real hub, or all in this process."""

import itertools
import tomllib

import numpy as np
from hub_members import control, member, serve_in_thread, sessions_of
from sites import write_silo

from cosilo.flows.run.members import assemble, propose, raise_if_refused
from cosilo.flows.run.rounds import Rounds
from cosilo.flows.state.checkpoint import Progress
from cosilo.learning.driver import Driver
from cosilo.learning.leverage.screening import Screening
from cosilo.learning.method.study import Study
from cosilo.learning.method.sums import Total, broadcast
from cosilo.learning.plan import Plan, agreement_for
from cosilo.silos.agent import Agent
from cosilo.silos.approval.approvals import Approvals, proposal_id
from cosilo.silos.config import SiloConfig
from cosilo.silos.records.releases import StoredArchive, memory_file, read_memory
from cosilo.silos.run.reading import read_rows
from cosilo.silos.tables.holdout import Basis


def study_of(text, name="s"):
    return Study.model_validate({"name": name, "table": "patients"} | tomllib.loads(text))


def by_analysis(plan, fits):
    """One fit, or a dictionary of them."""
    each = zip(plan.names, plan.procedures, fits, strict=True)
    fits = {name.partition(".")[2]: fit for name, procedure, fit in each if procedure.concludes}
    return fits.get("", fits)


class Consortium:
    """Enrolled silos in threads, whose operators approve whatever they are sent."""

    def __init__(self, enrolment, frames, extra=""):
        self.enrolment, self.configs, self.runs = enrolment, {}, itertools.count()
        for name, frame in frames.items():
            membership = member(enrolment, name, frame=frame, extra=extra)
            self.configs[name] = membership.config
            serve_in_thread(membership, Agent(membership.config, lambda _: None))
        control(enrolment, lambda hub: hub.online_soon(set(frames), 20))

    def write(self, frames, extra=""):
        for name, frame in frames.items():
            write_silo(self.configs[name].folder, name, frame, extra)

    async def _approved(self, hub, study, accept_risk):
        sessions = sessions_of(hub, study, f"run{next(self.runs)}")
        raise_if_refused(await propose(hub, study, proposal := sessions.run.proposal))
        for name in proposal.members:
            approvals = Approvals(SiloConfig.load(self.configs[name].file))
            approvals.approve(approvals.find(proposal_id(proposal))[0], accept_risk=accept_risk)
        return sessions

    def check(self, text):
        """Each silo's answer to `cosilo check`."""

        async def work(hub):
            sessions = await self._approved(hub, study := study_of(text), False)
            return await propose(hub, study, sessions.run.proposal, inspect=True)

        return control(self.enrolment, work)

    def run(self, text, name="s", accept_risk=False, stop=lambda rounds: False):
        """`rounds` then has each round's scores, and `folder` the run's files."""

        async def work(hub):
            sessions = await self._approved(hub, study := study_of(text, name), accept_risk)
            agreed, silos = await assemble(hub, study, sessions.run.proposal, print, True)
            sessions.run.min_silos, sessions.run.min_cell = agreed.min_silos, agreed.min_cell
            plan, progress, fits = Plan(study, agreed), Progress(silos=silos), []
            self.folder, self.rounds = hub.folder.parent / sessions.run.id, []
            for place in range(len(plan.procedures)):
                progress = progress.model_copy(update={"analysis": place})
                rounds = Rounds(sessions, plan, self.folder, progress, dict, self.rounds.append)
                rounds.begin()
                while rounds.driver.fit is None:
                    await rounds.train(round := rounds.next())
                    if stop(rounds):
                        return None
                    await rounds.aggregate(round)
                progress, fits = rounds.progress, [*fits, rounds.driver.fit]
            return by_analysis(plan, fits)

        return control(self.enrolment, work)


class Archives:
    """The same files, rows and sums with no hub and no masks, for many runs in little time."""

    def __init__(self, folder, frames, extra=""):
        self.folder, self.extra, self.configs, self.runs = folder, extra, {}, itertools.count()
        self.write(frames)

    def write(self, frames):
        for name, frame in frames.items():
            self.configs[name] = SiloConfig.load(write_silo(self.folder, name, frame, self.extra))

    def file(self, name):
        return memory_file(self.configs[name].home, "patients")

    def run(self, text, name="s", fit=True, may_skip=False, min_cell=5):
        """`rows` then has each silo's rows by analysis, and `plan` the run's."""
        study, run = study_of(text, name), f"run{next(self.runs)}"
        names, silos = study.silos or list(self.configs), {}
        self.plan = plan = Plan(study, agreement_for(study, len(names), 3, min_cell))
        for silo in names:
            config, file = self.configs[silo], self.file(silo)
            rows = read_rows(
                config, plan, remembered=Basis(is_number=read_memory(file)[0].is_number)
            )
            archive = StoredArchive(file, config.home / run)
            silos[silo] = Screening(run, plan.methods, rows, archive, study.waive is not None)
        clearance, fits = plan.clearing.clearance, []
        clearance.run_id, clearance.may_skip = run, may_skip
        clearance.recall = lambda: {silo: own.archive.releases() for silo, own in silos.items()}
        for analysis, procedure in zip(plan.names, plan.procedures, strict=True):
            driver, kept = Driver(procedure), [{} for _ in silos]
            while driver.fit is None:
                if procedure is plan.clearing:
                    seen = [own.at(driver.restart) for own in silos.values()]
                else:
                    each = zip(self.rows.values(), kept, strict=True)
                    seen = [r[analysis].in_sum(driver.step, driver.tested, k) for r, k in each]
                given = [driver.sum.contribute(broadcast(driver.state), rows) for rows in seen]
                total = {key: np.asarray(sum(one[key] for one in given)) for key in given[0]}
                kept = [rows.local for rows in seen]
                driver.advance(Total(total, len(silos)))
            fits.append(driver.fit)
            self.rows = {silo: own.cleared() for silo, own in silos.items()}
            if clearance.skipped or not fit:
                return clearance.skipped
        return by_analysis(plan, fits)
