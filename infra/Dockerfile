# One image for the coordinator, a silo, Prefect and MLflow, so that their versions always match.
# From the repository's root: docker build -f infra/Dockerfile -t cosilo .
FROM python:3.11-slim-bookworm AS build
# For example "[chem]".
ARG EXTRAS=""
COPY . /source
RUN python -m venv /opt/cosilo && /opt/cosilo/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/cosilo /opt/cosilo
RUN useradd --uid 10001 --home-dir /data --shell /usr/sbin/nologin cosilo \
    && install -d -o cosilo -g cosilo -m 0700 /data
# Only /data and /tmp need be writable.
ENV PATH=/opt/cosilo/bin:$PATH \
    COSILO_HOME=/data/cosilo \
    NUMBA_CACHE_DIR=/tmp/numba \
    MPLCONFIGDIR=/tmp/matplotlib \
    PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
EXPOSE 8443
CMD ["cosilo", "--help"]
