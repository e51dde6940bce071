"""A silo's agent and its operator's commands, in this process."""

import os
import tomllib

from sites import patients, write_silo
from typer.testing import CliRunner

from cosilo.cli import app
from cosilo.core.errors import CosiloError
from cosilo.learning.method.study import Study
from cosilo.learning.plan import pack_models
from cosilo.privacy.identity import Identity, fingerprint
from cosilo.silos import messages as m
from cosilo.silos.agent import Agent
from cosilo.silos.config import SiloConfig
from cosilo.silos.records import keys


class Operator:
    """Of the silo s0, whose two fellow members are only identities."""

    def __init__(self, folder, extra="", rehearsal=False):
        self.file = write_silo(folder, "s0", patients(0), extra)
        self.config = SiloConfig.load(self.file)
        self.agent = Agent(self.config, lambda _: None, rehearsal)
        self.members = {"s0": keys.identity(self.config).public}
        self.members |= {name: Identity(os.urandom(32)).public for name in ("s1", "s2")}

    def approve_in_advance(self):
        pins = "\n".join(f'{n} = "{fingerprint(key)}"' for n, key in self.members.items())
        self.file.write_text(f"{self.file.read_text()}[policy.auto_approve.members]\n{pins}")

    def proposal(self, text):
        study = Study.model_validate(tomllib.loads(text))
        return m.Proposal(study=study.model_dump_json(), members=self.members)

    def hears(self, text, inspect=False):
        """Whether the study is approved, or else why the silo refuses it."""
        answer, _ = self.agent.answer(m.Propose(proposal=self.proposal(text), inspect=inspect), b"")
        return answer.reason if isinstance(answer, m.Refused) else answer.approved

    def is_asked(self, text, run, clear=True, end=True):
        """Opens a run, and leaves the record that its sums would. Gives any refusal."""
        given = {"run": run, "session": "x"}
        request = m.Open(proposal=self.proposal(text), min_silos=3, min_cell=5, **given)
        offer, _ = self.agent.answer(request, pack_models({}))
        if isinstance(offer, m.Refused):
            return offer.reason
        self.agent._runs[run].journal.save(charged=True, cleared=clear)
        if end:
            self.agent.answer(m.Close(run=run, finished=clear), b"")
        return None

    def types(self, command, *words, answer=None):
        """What `cosilo silo` prints, with any error."""
        result = CliRunner().invoke(app, ["silo", command, str(self.file), *words], input=answer)
        assert isinstance(result.exception, CosiloError | None), result.output or result.exception
        return result.output + (f"Error: {result.exception}" if result.exception else "")
