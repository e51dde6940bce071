"""The coordinator's part in a run."""
