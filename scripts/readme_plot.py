"""Remake the README's plot from a result. Copy this to ask a question of your own."""

import sys
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

import trainsweep

ROOT = Path(__file__).resolve().parents[1]
FILE = sys.argv[1] if len(sys.argv) > 1 else ROOT / "results" / "reference" / "cpu.json"

table = trainsweep.load(FILE).query("status == 'ok'").sort_values("samples_per_second")
settings = table.case.str.extract(r"\[(.*)\]")[0].str.replace(",", ", ")
rate = table.samples_per_second
errors = [rate - table.samples_per_second_low, table.samples_per_second_high - rate]
colours = ["#999999" if speedup == 1 else "#0072B2" for speedup in table.speedup]

figure = Figure(figsize=(9, 0.36 * len(table) + 0.9), layout="constrained")
axes = figure.subplots()
axes.barh([textwrap.fill(text, 58) for text in settings], rate, xerr=errors, color=colours)
axes.set_xlabel("Samples per second, with 95% intervals (grey: the baseline)")
axes.set_title(f"{table.workload.iloc[0]} on {table.label.iloc[0]}")
axes.tick_params(axis="y", labelsize=8)
figure.savefig(ROOT / "docs" / "reference.png", dpi=100)
