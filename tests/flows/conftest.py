import pytest

from cosilo.flows.hub.enrolment import Enrolment
from cosilo.services.processes import Child, listen


@pytest.fixture
def enrolment(tmp_path):
    enrolment = Enrolment(tmp_path / "hub")
    with listen("127.0.0.1", 0) as listener:
        enrolment.announce("127.0.0.1", listener.getsockname()[1])
        hub = Child("cosilo.flows.hub.server", enrolment.folder, listener, log=tmp_path / "hub.log")
    with hub:
        yield enrolment
