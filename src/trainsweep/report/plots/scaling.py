"""Scaling over devices, and the balance among them."""

from typing import Any

from matplotlib.ticker import MaxNLocator, NullLocator

from trainsweep.analysis.ranking import Ranking
from trainsweep.analysis.scaling import curves, each_device
from trainsweep.report.plots.figure import (
    COLOURS,
    MARKERS,
    Plot,
    add_legend,
    colour_of,
    plain_ticks,
    stacked_panels,
)
from trainsweep.result.records import Result


def scaling_plot(machine: Result, ranking: Ranking, title: str) -> Plot | None:
    found = sorted(curves(ranking), key=lambda curve: -len(curve.points))[: len(MARKERS)]
    if not found:
        return None
    figure, panels = stacked_panels(f"Scaling: {title}", 2, 2.1)
    counts = sorted({1} | {count for curve in found for count in curve.points})
    names = "Speed-up (×)", "Efficiency (%)"
    for axes, name in zip(panels, names, strict=True):
        scale = {n: 100 / n if name.startswith("Eff") else 1 for n in counts}
        handles: list[Any] = []
        for curve, marker in zip(found, MARKERS, strict=False):
            points = curve.points.items()
            errors = [
                [(r.value - (r.low or r.value)) * scale[n] for n, r in points],
                [((r.high or r.value) - r.value) * scale[n] for n, r in points],
            ]
            values = [ratio.value * scale[n] for n, ratio in points]
            colour, dashes = COLOURS[curve.change], "--" if curve.name.startswith("dp") else "-"
            handles.append(
                axes.errorbar(
                    [*curve.points], values, errors, color=colour, marker=marker, ls=dashes
                )
            )
        handles += axes.plot(counts, [n * scale[n] for n in counts], ":", color="black")
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, list(map(str, counts)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlabel="Devices", ylabel=name, ylim=(0, None))
        axes.grid()
    add_legend(figure, handles, [*(curve.name for curve in found), "Ideal"])
    caption = (
        "Against the same settings on one device, unless the legend says otherwise, with 95%"
        " intervals. Efficiency is the speed-up"
        " over the number of devices. Colours are as in the plot of throughput."
    )
    if not machine.machine.get("gpu"):
        caption += " On a CPU, ranks share the cores that one process had, so expect no gain."
    return Plot("scaling", figure, caption)


def balance_plot(machine: Result, ranking: Ranking, title: str) -> Plot | None:
    row = max(ranking.rows, key=lambda row: row.case.number("devices_used") or 1)
    if (row.case.number("devices_used") or 1) < 2:
        return None
    readings = {
        "solo_step_seconds": ("A step alone (ms)", 1000),
        "gpu_utilization": ("GPU utilisation (%)", 1),
        "peak_memory_bytes": ("Peak GPU memory (MiB)", 2**-20),
    }
    readings = {key: axis for key, axis in readings.items() if each_device(row.case, key)}
    if not readings:
        return None
    heading = f"Each device, with {row.words}: {title}"
    figure, panels = stacked_panels(heading, len(readings), 1.9)
    for axes, (reading, (name, scale)) in zip(panels, readings.items(), strict=True):
        values = each_device(row.case, reading)
        axes.bar(range(len(values)), [value * scale for value in values], color=colour_of(row))
        axes.set(xlabel="Device" if machine.machine.get("gpu") else "Process", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.set_xlim(-0.6, len(values) - 0.4)
        plain_ticks(axes.yaxis, 4)
    caption = "The fastest case on the most devices. All wait for the slowest."
    return Plot("devices", figure, caption)
