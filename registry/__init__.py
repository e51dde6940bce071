"""MLflow: runs, plots, reports, packaged models and promotion."""
