import pytest
from deployment import Federation, Shell


@pytest.fixture(scope="session")
def federation(tmp_path_factory):
    """Shared, so that its servers start once. Rehearsals in its home use them too."""
    federation = Federation(tmp_path_factory.mktemp("federation"))
    yield federation
    federation.close()


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()
