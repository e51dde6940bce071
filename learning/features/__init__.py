"""Features as terms, and the pooled statistics that prepare them."""
