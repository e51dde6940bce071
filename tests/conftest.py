import os
import shutil

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

os.environ.update(
    DO_NOT_TRACK="1",
    OMP_NUM_THREADS="1",  # two workers share the cores
    OPENBLAS_NUM_THREADS="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)
for outside in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "COSILO_HOME", "COSILO_NOTIFY"):
    os.environ.pop(outside, None)


@pytest.fixture
def enrolment(tmp_path):
    from forked_hub import hub_in

    with hub_in(tmp_path) as enrolment:
        yield enrolment


@pytest.fixture(scope="session")
def chromium():
    found = shutil.which("chromium") or shutil.which("chromium-browser")
    if found is None:
        pytest.skip("chromium is not on PATH")
    return found


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all tests of the shared federation. Other files go to whoever is free."""
    for item in items:
        group = "federation" if "federation" in item.fixturenames else item.path.name
        item.add_marker(pytest.mark.xdist_group(group))
