"""A silo's part in a run."""
