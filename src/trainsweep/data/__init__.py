"""Readers of real data sets, and generated stand-ins. Users reach them through `inputs`."""
