"""`[derive]`: columns that a study works out from others, row by row."""
