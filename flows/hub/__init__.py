"""The one port that silos dial."""
