"""What a silo keeps on disk."""
