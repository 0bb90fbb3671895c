"""Checks that a case trains as its baseline does: on the same data, with the same updates."""
