"""Noticing work that a script was never meant to do."""
