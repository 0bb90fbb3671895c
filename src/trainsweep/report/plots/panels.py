"""Plots with two numeric axes: heat maps, trade-offs, and load over time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from trainsweep.analysis.effects import Slice, best_row, frontier, sort_key
from trainsweep.analysis.ranking import Ranking
from trainsweep.analysis.reliability import doubt_about
from trainsweep.analysis.statistics import rate_interval
from trainsweep.plan.axes import Change
from trainsweep.report import numbers
from trainsweep.report.plots.figure import (
    LEGEND,
    MARKERS,
    PHONE_INCHES,
    Plot,
    add_legend,
    arms,
    colour_of,
    fitted,
    new_figure,
    plain_ticks,
    stacked_panels,
)
from trainsweep.result.records import CaseResult, Result

_MOST_CELLS = 10
_STATUS_WORDS = {"out_of_memory": "out of\nmemory", "not_run": "not run"}


def heat_map(table: Slice, unit: str, title: str) -> Plot:
    sides = [sorted(set(side), key=sort_key) for side in zip(*table.cells, strict=True)]
    rows, columns = (side[:: math.ceil(len(side) / _MOST_CELLS)] for side in sides)
    cases = [[table.cells.get((row, column)) for column in columns] for row in rows]
    rates = np.array([[(case and case.rate) or np.nan for case in line] for line in cases])
    top = max((case.rate or 0) for case in table.cells.values())
    held = f"with {table.held}" if table.held else "the rest as in the baseline"
    heading = f"{table.names[0]} × {table.names[1]}, {held}: {title}"
    width = max(PHONE_INCHES, 0.66 * len(columns) + 0.8)
    figure = new_figure(heading, 0.42 * len(rows) + 0.6, width)
    axes = figure.subplots()
    axes.pcolormesh(rates, cmap="Greens", vmin=0, vmax=top, edgecolors="white", linewidth=2)
    for y, line in enumerate(cases):
        for x, case in enumerate(line):
            if case is not None and case.rate:
                margin = [numbers.margin(case)] if len(case.trials) > 1 else []
                text = "\n".join([numbers.rate(case.rate), *margin])
                colour = "white" if case.rate > 0.65 * top else "black"
            else:
                status = case and _STATUS_WORDS.get(case.status, fitted(case.status, 9, 2))
                text = status or "not in\nthe grid"
                colour = "black"
            bold = "bold" if case and case.status == "out_of_memory" else "normal"
            axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=colour, weight=bold)
    axes.set_xticks(np.arange(len(columns)) + 0.5, [fitted(str(value), 10, 2) for value in columns])
    axes.set_yticks(np.arange(len(rows)) + 0.5, [fitted(str(value), 10, 2) for value in rows])
    axes.set(ylabel=table.names[0], xlabel=table.names[1])
    axes.invert_yaxis()
    caption = f"{unit.capitalize()}s per second, with the 95% interval. Darker is faster."
    if len(rows) * len(columns) < len(sides[0]) * len(sides[1]):
        caption += " Some rows or columns are left out."
    return Plot("heat-map", figure, caption)


def trade_off_plot(machine: Result, ranking: Ranking, title: str) -> Plot | None:
    rows = [row for row in ranking.rows if row.change is not Change.UNRANKED]
    on_gpu = machine.machine.get("gpu")
    memory = "Peak GPU memory" if on_gpu else "Peak memory"
    energy = f"GPU energy (mJ per {ranking.unit})"
    readers: list[tuple[str, Callable[[CaseResult], float | None], float]] = [
        ("CPU load (cores)", lambda case: case.number("cpu_cores"), 1),
        (f"{memory} (MiB)", lambda case: numbers.memory_bytes(machine, case), 2**-20),
        (energy, lambda case: case.number("energy_joules_per_sample"), 1000),
    ]
    costs = {
        name: {r.case.id: value * scale for r in rows if (value := read(r.case)) is not None}
        for name, read, scale in readers
    }
    missing = _missing([name for name, cost in costs.items() if not cost and on_gpu])
    costs = {name: cost for name, cost in costs.items() if cost}
    is_ranked = not any(doubt_about(row.case) or len(row.case.trials) < 2 for row in rows)
    if len(rows) < 2 or not costs:
        return None
    figure, panels = stacked_panels(f"What the speed costs: {title}", len(costs), 2.1)
    top = 1.15 * max(row.case.rate or 0 for row in rows)
    used = {colour_of(row) for row in rows}
    markers = {c: marker for c, marker in zip(LEGEND, MARKERS, strict=False) if c in used}
    for axes, (name, cost) in zip(panels, costs.items(), strict=True):
        axes.set_xlabel(name)
        for depth, (colour, marker) in enumerate(markers.items()):
            if cases := [r.case for r in rows if colour_of(r) == colour and r.case.id in cost]:
                errors = [
                    arms(c.rate or 0, rate_interval(c.trials) or (c.rate or 0,) * 2) for c in cases
                ]
                axes.errorbar(
                    [cost[case.id] for case in cases],
                    [case.rate or 0 for case in cases],
                    np.array(errors)[:, :, 0].T,
                    fmt=marker,
                    ms=4,
                    lw=0.7,
                    zorder=9 - depth,
                    color=colour,
                )
        best = frontier([r.case for r in rows if r.case.id in cost], lambda case: cost[case.id])  # noqa: B023
        points = [(cost[case.id], case.rate or 0, ranking.places[case.id]) for case in best]
        right = 1.15 * max(cost.values()) or 1
        left = min(points[0][0] - 0.25 * right, 0)
        axes.set(xlim=(left, right), ylim=(0, top), ylabel=numbers.rate_title(ranking.unit))
        if is_ranked:
            _mark_best(axes, points, right, top)
        plain_ticks(axes.xaxis, 4)
        axes.set_xticks([tick for tick in axes.get_xticks() if 0 <= tick <= right])
        plain_ticks(axes.yaxis)
        axes.grid()
    handles = [Line2D([], [], ls="", marker=m, color=colour) for colour, m in markers.items()]
    ring = Line2D([], [], ls="", marker="o", ms=9, mfc="none", color="black")
    labels = [*(LEGEND[c] for c in markers), *["Best trade-off"] * is_ranked]
    add_legend(figure, [*handles, ring][: len(labels)], labels)
    caption = (
        "No case is both faster and cheaper than a ringed one. Numbers refer to the ranked table."
    )
    if not is_ranked:
        caption = "The trials are too few, unsteady or disturbed to say which trade-off is best."
    return Plot("trade-offs", figure, caption + missing)


def _missing(names: Sequence[str]) -> str:
    return f" Not read: {', '.join(name.partition(' (')[0] for name in names)}." if names else ""


def _mark_best(
    axes: Axes, points: Sequence[tuple[float, float, str]], right: float, top: float
) -> None:
    """Draw a ring around each point, and number those that have room, the fastest first."""
    xs, ys, _ = zip(*points, strict=True)
    axes.plot(xs, ys, "o", ms=9, mfc="none", color="black", zorder=10)
    taken: list[tuple[float, float]] = []
    for x, y, label in reversed(points):
        if all(abs(x - a) / right > 0.4 or abs(y - b) / top > 0.1 for a, b in taken):
            taken.append((x, y))
            # Above and to the left of a best trade-off, the plot is empty.
            line = {"arrowstyle": "-", "lw": 0.6, "shrinkA": 0, "shrinkB": 4}
            axes.annotate(
                label,
                (x, y),
                (-14, 0),
                textcoords="offset points",
                ha="right",
                va="center",
                arrowprops=line,
            )


def timeline_plot(machine: Result, ranking: Ranking, title: str) -> Plot | None:
    rows = [row for row in (ranking.baseline, best_row(ranking)) if row]
    names = {"gpu_utilization": "GPU utilisation (%)", "cpu_cores": "CPU load (cores)"}
    lines = {
        reading: [(row, _series(row.case.readings.get("timeline"), reading)) for row in rows]
        for reading in names
    }
    lines = {name: each for name, each in lines.items() if any(p for _, p in each)}
    missing = _missing(
        [names[key] for key in names if key not in lines and machine.machine.get("gpu")]
    )
    if not rows or not lines:
        return None
    figure, panels = stacked_panels(f"Load while training: {title}", len(lines), 1.8)
    dashes = {True: "--", False: "-"}
    for axes, (reading, each) in zip(panels, lines.items(), strict=True):
        axes.set(xlabel="Seconds into the timing", ylabel=names[reading])
        values = [value for _, points in each for _, value in points]
        for row, points in each:
            if points:
                style = dashes[row.is_baseline]
                axes.plot(*zip(*points, strict=True), style, marker=".", color=colour_of(row))
        top = 105 if reading == "gpu_utilization" else 1.15 * max(values) or 1
        axes.set(xlim=(0, None), ylim=(0, top))
        axes.xaxis.set_major_locator(MaxNLocator(6))
        axes.grid()
    add_legend(
        figure,
        [Line2D([], [], color=colour_of(row), ls=dashes[row.is_baseline]) for row in rows],
        ["Baseline" if r.is_baseline else f"Best case ({ranking.places[r.case.id]})" for r in rows],
    )
    best = f" The best case is {rows[-1].words}." if not rows[-1].is_baseline else ""
    return Plot("timeline", figure, f"One trial of each, read five times a second.{best}{missing}")


def _series(timeline: Any, reading: str) -> list[tuple[float, float]]:
    if not isinstance(timeline, dict):
        return []
    columns = [timeline.get(name, ()) for name in ("seconds", reading)]
    if not all(isinstance(column, list) for column in columns):
        return []
    return [(x, y) for x, y in zip(*columns, strict=False) if {type(x), type(y)} <= {int, float}]
