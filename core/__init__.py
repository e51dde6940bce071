"""Errors, settings and files, for every other folder."""
