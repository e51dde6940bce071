"""`[validation]`: each patient is scored by a model that was fitted without them."""
