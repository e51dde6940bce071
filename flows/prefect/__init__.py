"""Prefect's server, API and deployments."""
