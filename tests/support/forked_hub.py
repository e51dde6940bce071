"""A hub in a process of its own, forked from one that has loaded it, which takes no time."""

import multiprocessing
import os
from contextlib import contextmanager

import uvloop

from cosilo.flows.hub import mailbox
from cosilo.flows.hub.enrolment import Enrolment
from cosilo.flows.hub.server import serve
from cosilo.services.processes import listen

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["pytest", "cosilo.flows.hub.server", "cosilo.services.processes"])


def _serve(folder, listener):
    os.dup2(os.open(folder.parent / "hub.log", os.O_WRONLY | os.O_CREAT), 2)
    mailbox._GRACE_SECONDS = 0.75  # which tests of dropouts wait out
    uvloop.run(serve(folder, listener))


@contextmanager
def hub_in(folder, listener=None):
    enrolment = Enrolment(folder / "hub")
    with listener or listen("127.0.0.1", 0) as listener:
        enrolment.announce(*listener.getsockname()[:2])
        hub = _FORKS.Process(target=_serve, args=(enrolment.folder, listener), daemon=True)
        hub.start()
    try:
        yield enrolment
    finally:
        hub.kill()
        hub.join()
