"""Plots, with matplotlib. Each function returns a `Plot`, or None if the data has none."""
