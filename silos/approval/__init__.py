"""What a silo's operator and policy allow."""
