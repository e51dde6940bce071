"""A table of results as plain data, and the words that its maker and its printer agree on.

They stand apart from `learning`, so that printing a result loads neither Polars nor NumPy.
"""

Cell = str | int | float | None
Table = list[dict[str, Cell]]
FLOW = "flow"  # the table of the rows behind a result, to which a method may add lines
SEARCH = "search"  # the table of a search's candidates
SUPPRESSED = "suppressed"  # in place of a small count
MISSING_LEVEL = "(missing)"
