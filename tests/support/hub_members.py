"""Joining a test's hub, and commanding it."""

import asyncio
import os

from sites import patients, write_silo

from cosilo.flows.hub.control import Control
from cosilo.silos.config import SiloConfig
from cosilo.silos.network.membership import Membership


def member(enrolment, name, token=None, rows=50, extra=""):
    file = write_silo(enrolment.folder.parent / os.urandom(4).hex(), name, patients(0, rows), extra)
    membership = Membership(SiloConfig.load(file))
    membership.join(token or enrolment.invite(name))
    return membership


def control(enrolment, work):
    async def run():
        async with Control(enrolment.folder) as control:
            return await work(control)

    return asyncio.run(run())
