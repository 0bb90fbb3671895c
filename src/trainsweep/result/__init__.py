"""The result file and the journal that it is built from. No torch."""
