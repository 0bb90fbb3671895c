"""Two commits of the user's code, measured trial by trial. No torch."""
