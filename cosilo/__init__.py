"""Cross-silo federated learning."""
