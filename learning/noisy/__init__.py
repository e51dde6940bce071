"""Sums under differential privacy."""
