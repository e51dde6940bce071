"""A folder for each family of methods. None imports another."""
