import pytest
from table_sites import Site


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
