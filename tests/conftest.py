import os

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

os.environ.update(
    DO_NOT_TRACK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)
for outside in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "COSILO_HOME"):
    os.environ.pop(outside, None)
