"""Readings of GPUs, processes and the machine. No torch."""
