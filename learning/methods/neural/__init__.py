"""Neural networks on a table's columns."""
