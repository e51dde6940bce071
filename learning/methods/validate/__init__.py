"""`validate`: the scores of a model that was fitted elsewhere.

Whoever states a model can aim it at a patient, and rounding is no cover against many runs. So
outcomes are only ever summed with a few weights that follow from the prediction, and each of those
is a column of the leverage test. Predictions are first put on a grid, so that two runs' columns
are either the same or plainly different.
"""
