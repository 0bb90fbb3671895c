"""Dot plots on a logarithmic axis: the effect of each setting, and other people's benchmarks."""

import math
from collections.abc import Callable, Sequence
from statistics import median

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from trainsweep.analysis.effects import axis_effects
from trainsweep.analysis.ranking import Ranking
from trainsweep.analysis.statistics import Ratio
from trainsweep.report import numbers
from trainsweep.report.plots.figure import (
    FILE_COLOURS,
    MARKERS,
    Plot,
    add_legend,
    arms,
    row_chart,
)
from trainsweep.result.records import Result

_MOST_ROWS = 40
_MOST_DOTS = 12
_MOST_TICKS = 5


def effects_plot(ranking: Ranking, title: str) -> Plot | None:
    every = axis_effects(ranking)
    largest = sorted(every, key=lambda name: -abs(math.log(median([r.value for r in every[name]]))))
    effects = {name: ratios for name, ratios in every.items() if name in largest[:_MOST_ROWS]}
    if not effects:
        return None
    texts = [_summary(ratios) for ratios in effects.values()]
    figure, axes, centres = row_chart(f"The effect of each setting: {title}", list(effects), texts)
    values = [1.0]
    for centre, ratios in zip(centres, effects.values(), strict=True):
        ordered = sorted(ratios, key=lambda ratio: ratio.value)
        count = min(len(ordered), _MOST_DOTS)
        for place in range(count):
            share = place / (count - 1) if count > 1 else 0.5
            ratio = ordered[round(share * (len(ordered) - 1))]
            error = arms(ratio.value, (ratio.low, ratio.high)) if ratio.low and ratio.high else None
            y = centre + (share - 0.5) * min(0.3 * count, 0.9)
            axes.errorbar(ratio.value, y, xerr=error, fmt="o", ms=4, lw=0.8, color="black")
            values.append(max(ratio.low or ratio.value, ratio.value / 1.5))
            values.append(min(ratio.high or ratio.value, ratio.value * 1.5))
    axes.axvline(1, color="black", lw=0.8)
    _log_axis(axes, values, lambda value: f"{value:g}×")
    axes.set_xlabel("Speed against the baseline's value (logarithmic)")
    caption = (
        "Each dot is a pair of cases that differ in that setting alone, with its 95% interval."
        f" Up to {_MOST_DOTS} pairs are drawn, from the lowest to the highest."
    )
    if len(effects) < len(every):
        caption += f" Shown: the {_MOST_ROWS} largest of {len(every)} effects."
    return Plot("effects", figure, caption)


def _summary(ratios: Sequence[Ratio]) -> str:
    middle = numbers.times(median([ratio.value for ratio in ratios]))
    if len(ratios) > 1:
        return f"{middle} (median of {len(ratios)})"
    if ratios[0].p_value is None:
        return f"{middle} (noise unknown)"
    return middle if ratios[0].differs else f"{middle} (within the noise)"


def benchmark_plots(files: Sequence[Result], most: int = 4) -> list[Plot]:
    shown = files[: len(FILE_COLOURS)]
    times = [{case.id: case for case in file.cases if case.seconds} for file in shown]
    names = list(dict.fromkeys(name for file in times for name in file))
    plots = []
    for start in range(0, min(len(names), most * _MOST_ROWS), _MOST_ROWS):
        part = names[start : start + _MOST_ROWS]
        title = f"Benchmarks {start + 1} to {start + len(part)} of {len(names)}"
        if len(shown) < len(files):
            title += f", in the first {len(shown)} files"
        figure, axes, centres = row_chart(title, part, [])
        values = []
        for centre, name in zip(centres, part, strict=True):
            holders = [number for number, file in enumerate(times) if name in file]
            for place, number in enumerate(holders):
                case = times[number][name]
                seconds, quartiles = case.seconds or 0, case.readings.get("quartiles")
                y = centre + 1.0 * ((place + 0.5) / len(holders) - 0.5)
                error = arms(seconds, quartiles) if quartiles else None
                marker, colour = MARKERS[number], FILE_COLOURS[number]
                axes.errorbar(seconds, y, xerr=error, fmt=marker, ms=4, lw=1, color=colour)
                values += [seconds, *(quartiles or ())]
        _log_axis(axes, values, numbers.duration)
        axes.set_xlabel("Median time (logarithmic; shorter is better)")
        handles = [
            Line2D([], [], ls="", marker=marker, color=colour)
            for marker, colour in zip(MARKERS, FILE_COLOURS[: len(shown)], strict=False)
        ]
        add_legend(figure, handles, [file.name for file in shown])
        plots.append(Plot("benchmarks", figure, "Lines span the middle half of the rounds."))
    return plots


def _log_axis(axes: Axes, values: Sequence[float], spell: Callable[[float], str]) -> None:
    low, high = min(values) / 1.1, max(values) * 1.1
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks: list[float] = []
    for steps in (
        (1, 1.1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9),
        (1, 1.5, 2, 3, 5, 7),
        (1, 2, 5),
        (1,),
    ):
        ticks = [tick for d in decades for step in steps if low <= (tick := step * 10.0**d) <= high]
        if len(ticks) <= _MOST_TICKS:
            break
    axes.set_xscale("log")
    axes.grid(axis="x")
    axes.set_xlim(low, high)
    axes.xaxis.set_major_locator(FixedLocator(ticks[:: math.ceil(len(ticks) / _MOST_TICKS) or 1]))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: spell(value)))
