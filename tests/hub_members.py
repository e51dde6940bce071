"""Joining a test's hub, and commanding it."""

import asyncio
import os

from sites import patients, write_silo

from cosilo.flows.control import Control
from cosilo.silos.config import SiloConfig
from cosilo.silos.membership import Membership


def member(roll, name, token=None, rows=50, extra=""):
    file = write_silo(roll.folder.parent / os.urandom(4).hex(), name, patients(0, rows), extra)
    membership = Membership(SiloConfig.load(file))
    membership.join(token or roll.invite(name))
    return membership


def control(roll, work):
    async def run():
        async with Control(roll.folder) as control:
            return await work(control)

    return asyncio.run(run())
