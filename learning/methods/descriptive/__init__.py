"""Table 1 and survival curves."""
