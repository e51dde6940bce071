"""Scoring a model from sums."""
