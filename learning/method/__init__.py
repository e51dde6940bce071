"""The study's schema, and the interface that every method has."""
