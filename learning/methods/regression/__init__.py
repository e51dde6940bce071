"""Linear, logistic, Poisson, negative binomial, ordinal and Cox models."""
