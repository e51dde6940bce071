import pytest

from cosilo.flows.roll import Roll
from cosilo.processes import Child, listen


@pytest.fixture
def roll(tmp_path):
    roll = Roll(tmp_path / "hub")
    with listen("127.0.0.1", 0) as listener:
        roll.announce("127.0.0.1", listener.getsockname()[1])
        hub = Child("cosilo.flows.hub_server", roll.folder, listener, log=tmp_path / "hub.log")
    with hub:
        yield roll
