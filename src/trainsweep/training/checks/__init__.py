"""Runs a workload under two settings, to collect what `runtime/checks/` compares."""
