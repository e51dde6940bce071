import pytest
from deployment import Federation, Shell, free_port
from inbox import Inbox


@pytest.fixture(scope="session")
def inbox():
    return Inbox()


@pytest.fixture(scope="session")
def federation(tmp_path_factory, inbox):
    """Shared, so that its servers start once. Rehearsals in its home use them too.

    Its home's name, its proxies and a user's own settings for Prefect are all awkward.
    """
    folder = tmp_path_factory.mktemp("federation")
    (folder / "prefect.toml").write_text(
        "[tasks]\ndefault_retries = 3\n[flows]\ndefault_retries = 3"
    )
    proxies = {
        "ALL_PROXY": f"socks5://127.0.0.1:{free_port()}",
        "no_proxy": "[::1],fd00::/8,127.0.0.1",
    }
    federation = Federation(folder, proxies, home="my home %41 é", notify=inbox.urls)
    yield federation
    federation.close()


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()
