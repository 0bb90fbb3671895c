"""Remake the README's plot from a result. Copy this to ask a question of your own."""

import textwrap

from matplotlib.figure import Figure

from readme_table import ROOT, measured

table = measured().sort_values("samples_per_second")
rate = table.samples_per_second
errors = [rate - table.samples_per_second_low, table.samples_per_second_high - rate]
colours = ["#999999" if speedup == 1 else "#0072B2" for speedup in table.speedup]

figure = Figure(figsize=(9, 0.36 * len(table) + 0.9), layout="constrained")
axes = figure.subplots()
axes.barh([textwrap.fill(text, 58) for text in table.words], rate, xerr=errors, color=colours)
axes.set_xlabel(
    f"{table.unit.iloc[0].capitalize()}s per second, with 95% intervals (grey: the baseline)"
)
axes.set_title(f"{table.workload.iloc[0]} on {table.label.iloc[0]}")
axes.tick_params(axis="y", labelsize=8)
figure.savefig(ROOT / "docs" / "reference.png", dpi=100)
