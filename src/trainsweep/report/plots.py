"""The comparison plot that ends a run."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from trainsweep.analysis.ranking import Change, rank
from trainsweep.analysis.statistics import rate_interval
from trainsweep.report import numbers
from trainsweep.report.blocks import wrap
from trainsweep.result.files import replacing
from trainsweep.result.records import Result

_COLOURS = dict(zip(Change, ("#0072B2", "#E69F00", "#CC79A7", "#999999"), strict=True))
_MOST_BARS = 12  # of each kind


def plot_ranking(result: Result, path: Path) -> None:
    panels = [
        (
            ranking,
            [
                r
                for c in Change
                for i, r in enumerate(ranking.section(c))
                if i < _MOST_BARS or r.is_baseline
            ],
        )
        for ranking in rank(result)[:8]
        if ranking.rows
    ]
    heights = [0.5 * len(rows) + 1.2 for _, rows in panels]
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(10, sum(heights) + 0.4), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (ranking, rows) in zip(grid[:, 0], panels, strict=True):
            for place, row in enumerate(rows):
                rate = row.case.rate or 0
                low, high = rate_interval(row.case.trials) or (rate, rate)
                axes.barh(
                    place, rate, color=_COLOURS[row.change], xerr=[[rate - low], [high - rate]]
                )
                axes.text(high, place, f"  {numbers.rate(rate)} ({numbers.gain(row)})", va="center")
            axes.set_yticks(range(len(rows)), ["\n".join(wrap(row.words, 62)) for row in rows])
            axes.invert_yaxis()
            axes.margins(x=0.2)
            axes.set(title=f"{ranking.title} on {result.label}", xlabel="Samples per second")
        shown = {row.change for _, rows in panels for row in rows}
        handles = [Patch(color=_COLOURS[c], label=c.value) for c in Change if c in shown]
        figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
        with replacing(path) as draft:
            figure.savefig(draft, dpi=120)
