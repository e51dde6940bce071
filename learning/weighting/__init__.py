"""Weights from a column or a propensity model, for regressions and curves."""
