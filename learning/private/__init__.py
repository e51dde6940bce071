"""Phases under differential privacy."""
