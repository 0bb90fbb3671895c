"""Planning a run and driving it, in the process that the user started. No torch."""
