"""Statistics and comparisons over results. No torch."""
