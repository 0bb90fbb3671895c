"""Watching a command that trainsweep did not write. No torch."""
