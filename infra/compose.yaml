# A coordinator with Prefect and MLflow on PostgreSQL. docs/deployment.md says how to start it.
# Passwords go into URLs, so make them with `openssl rand -hex 24`.
name: cosilo

x-no-calls-home: &no-calls-home
  DO_NOT_TRACK: "1"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""

# With no `image` name, Compose can only build this; it never pulls a stranger's "cosilo".
x-ours: &ours
  build:
    context: ..
    dockerfile: infra/Dockerfile
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-patience: &patience
  interval: 10s
  timeout: 10s
  start_period: 3m

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      PREFECT_DB_PASSWORD: ${PREFECT_DB_PASSWORD:?set it in infra/.env}
      MLFLOW_DB_PASSWORD: ${MLFLOW_DB_PASSWORD:?set it in infra/.env}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    networks: [database]
    healthcheck:
      <<: *patience
      # Over TCP, which opens only after databases.sql has run.
      test: [CMD, pg_isready, --host, 127.0.0.1]

  prefect:
    <<: *ours
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      <<: *no-calls-home
      PREFECT_HOME: /tmp/prefect
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${PREFECT_DB_PASSWORD:?set it in infra/.env}@postgres:5432/prefect
      PREFECT_SERVER_API_AUTH_STRING: cosilo:${PREFECT_PASSWORD:?set it in infra/.env}
      PREFECT_SERVER_CSRF_PROTECTION_ENABLED: "true"
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/prefect/ui
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_REGISTER_BLOCKS_ON_START: "false"
      PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS: "20"
      # A round makes a task for each silo, and recording them one by one is several times the work.
      PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE: "200"
      PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL: "1"
      PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE: "200"
      PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL: "1"
    ports: ["127.0.0.1:4200:4200"]
    networks: [database, default]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]

  mlflow:
    <<: *ours
    command: [mlflow, server, --host, 0.0.0.0, --port, "5000", --workers, "1", --artifacts-destination, /data/artifacts]
    environment:
      <<: *no-calls-home
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://mlflow:${MLFLOW_DB_PASSWORD:?set it in infra/.env}@postgres:5432/mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,127.0.0.1:5000,localhost:5000
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_ENABLE_AI_GATEWAY: "false"
    volumes: ["mlflow:/data"]
    ports: ["127.0.0.1:5000:5000"]
    networks: [database, default]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]

  coordinator:
    <<: *ours
    command:
      - cosilo
      - up
      - --host=0.0.0.0
      - --public-address=${HUB_HOST:?the name that silos dial; set it in infra/.env}:${HUB_PORT:-8443}
    environment:
      <<: *no-calls-home
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: cosilo:${PREFECT_PASSWORD:?set it in infra/.env}
      PREFECT_UI_URL: http://127.0.0.1:4200
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_UI_URL: http://127.0.0.1:5000
    volumes:
      - coordinator:/data
      - ./studies:/studies:ro
    ports: ["${HUB_PORT:-8443}:8443"]
    depends_on:
      prefect: { condition: service_healthy }
      mlflow: { condition: service_healthy }

networks:
  database:
    internal: true

volumes:
  postgres:
  mlflow:
  coordinator:
