"""Packaging, registering, promoting and finding models."""
