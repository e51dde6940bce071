"""A silo's connection to the hub."""
