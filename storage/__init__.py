"""Files that both silos and the coordinator read and write."""
