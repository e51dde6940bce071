"""A keyboard's suggestions."""
