"""Scaling over devices, and the balance among them."""

from matplotlib.ticker import MaxNLocator, NullLocator

from trainsweep.analysis.ranking import Ranking
from trainsweep.analysis.scaling import curves, each_device
from trainsweep.report.plots.figure import (
    BLUE,
    GREY,
    MARKERS,
    SERIES,
    Plot,
    fitted,
    new_figure,
    plain_ticks,
)


def scaling_plot(ranking: Ranking, title: str) -> Plot | None:
    found = sorted(curves(ranking), key=lambda curve: -len(curve.points))[: len(SERIES)]
    if not found:
        return None
    figure = new_figure(f"Scaling: {title}", 3.4 + 0.2 * len(found))
    counts = sorted({1} | {count for curve in found for count in curve.points})
    names = "Speed-up over one device (×)", "Efficiency (%)"
    for axes, name in zip(figure.subplots(1, 2), names, strict=True):
        scale = {n: 100 / n if name.startswith("Eff") else 1 for n in counts}
        for curve, colour, marker in zip(found, SERIES, MARKERS, strict=False):
            points = curve.points.items()
            errors = [
                [(r.value - (r.low or r.value)) * scale[n] for n, r in points],
                [((r.high or r.value) - r.value) * scale[n] for n, r in points],
            ]
            values = [ratio.value * scale[n] for n, ratio in points]
            label = fitted(curve.name, 50, 3)
            axes.errorbar([*curve.points], values, errors, color=colour, marker=marker, label=label)
        axes.plot(counts, [n * scale[n] for n in counts], ":", color=GREY, label="Ideal")
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, list(map(str, counts)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlabel="Devices", ylabel=name, ylim=(0, None))
        axes.grid()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    caption = "Against the same settings on one device, with 95% intervals."
    if ranking.rows[0].case.number("peak_memory_bytes") is None:
        caption += " On a CPU, ranks share the cores that one process had, so expect no gain."
    return Plot("scaling", figure, caption)


def balance_plot(ranking: Ranking, title: str) -> Plot | None:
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
    figure = new_figure(f"Each device, with {row.words}: {title}", 2.6)
    panels = figure.subplots(1, len(readings), squeeze=False)[0]
    for axes, (reading, (name, scale)) in zip(panels, readings.items(), strict=True):
        values = each_device(row.case, reading)
        axes.bar(range(len(values)), [value * scale for value in values], color=BLUE)
        axes.set(xlabel="Device", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        plain_ticks(axes.yaxis, 4)
    caption = "The fastest case on the most devices. All wait for the slowest."
    return Plot("devices", figure, caption)
