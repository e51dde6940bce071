"""All that runs inside an institution."""
