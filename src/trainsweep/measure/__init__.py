"""Trials: timing one, launching many, and the pytest plugin that drives them."""
