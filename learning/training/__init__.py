"""Rounds of local training, and the strategies that average them."""
