"""Studies, features, models, strategies and metrics. No I/O."""
