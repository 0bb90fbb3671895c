"""Readers of real data sets, and generated stand-ins for them."""
