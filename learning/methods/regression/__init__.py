"""Linear, logistic, Poisson and Cox models."""
