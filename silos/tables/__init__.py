"""Reading a silo's tables."""
