"""Joining a test's hub, and commanding it."""

import asyncio
import os
import threading
from contextlib import closing, suppress

from sites import patients, write_silo

from cosilo.flows.hub.control import Control, Payload
from cosilo.flows.run.members import proposal_for
from cosilo.flows.run.sessions import Sessions
from cosilo.flows.state.runs import Run
from cosilo.learning.plan import pack_models
from cosilo.silos.config import SiloConfig
from cosilo.silos.network.membership import Membership
from cosilo.silos.network.serve import Server


def member(enrolment, name, token=None, rows=50, extra="", frame=None):
    frame = patients(0, rows) if frame is None else frame
    file = write_silo(enrolment.folder.parent / os.urandom(4).hex(), name, frame, extra)
    membership = Membership(SiloConfig.load(file))
    membership.join(token or enrolment.invite(name))
    return membership


def control(enrolment, work):
    async def run():
        async with Control(enrolment.folder) as control:
            return await work(control)

    return asyncio.run(run())


def serve_in_thread(membership, agent):
    def serve():
        with suppress(BaseException), closing(membership.link()) as link:
            Server(agent, membership, lambda _: None)._converse(link)

    threading.Thread(target=serve, daemon=True).start()


def sessions_of(hub, study, id="r", deadline=30):
    """Of a run without champions, among all that have joined."""
    run = Run(id=id, name=study.name, study="", silos_folder=None, min_silos=3, min_cell=5)
    run.proposal = proposal_for(hub.folder, study)
    (champions := hub.folder / "champions").write_bytes(pack_models({}))
    return Sessions(hub, run, Payload.whole(champions), deadline, lambda _: None)
