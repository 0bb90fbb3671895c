"""Series over runs, with their steps, drift and outliers."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from trainsweep.analysis.history import History
from trainsweep.report.history import QUANTITIES, series_name
from trainsweep.report.plots.figure import BLUE, ORANGE, fitted, new_figure, plain_ticks, style
from trainsweep.result.files import replacing

_MOST_PANELS = 20


def plot_histories(histories: Sequence[History], path: Path) -> None:
    shown = sorted(histories, key=lambda h: not (h.steps or h.drifts))[:_MOST_PANELS]
    title = "History"
    if len(shown) < len(histories):
        title += f": {len(shown)} of {len(histories)} series, those that changed first"
    with style():
        figure = new_figure(title, 2.1 * len(shown) + 0.4)
        panels = figure.subplots(len(shown), squeeze=False)[:, 0]
        for axes, history in zip(panels, shown, strict=True):
            points, odd = history.series.points, history.outliers
            runs, values = [p.index for p in points], [p.value for p in points]
            axes.plot(runs, values, ".-", lw=0.6, ms=4, color=BLUE)
            axes.plot([p.index for p in odd], [p.value for p in odd], "x", color="black")
            for step in history.steps:
                for point in filter(None, (step.first_part, step.after)):
                    axes.axvline(point.index - 0.5, color="black", ls="--", lw=1)
            for drift in history.drifts:
                axes.axvspan(drift.before.index, drift.after.index, color=ORANGE, alpha=0.18, lw=0)
            axes.set_title(fitted(series_name(history.series), 105, 3), loc="left", fontsize=9)
            axes.set(xlabel="Run", ylabel=QUANTITIES[history.series.quantity])
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            plain_ticks(axes.yaxis, 4)
        handles = [
            Line2D([], [], color="black", ls="--", label="Step"),
            Line2D([], [], color=ORANGE, alpha=0.3, lw=8, label="Drift"),
            Line2D([], [], color="black", ls="", marker="x", label="Lone outlier"),
        ]
        figure.legend(handles=handles, loc="outside lower center", ncols=3)
        with replacing(path) as draft:
            figure.savefig(draft, dpi=110)
