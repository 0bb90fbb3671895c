"""The search for the fastest settings. No torch."""
