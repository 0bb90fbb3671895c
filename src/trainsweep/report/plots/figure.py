"""What all plots share: colours, labels that fit, bar charts, and saving."""

import contextlib
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from trainsweep.analysis.ranking import Row
from trainsweep.plan.axes import Change
from trainsweep.report.blocks import cell_len, wrap
from trainsweep.result.files import replacing

# Okabe and Ito's colours, which stay apart under each kind of colour blindness.
BLUE, ORANGE, PURPLE = "#0072B2", "#E69F00", "#CC79A7"
# In a report a colour has one meaning: the baseline, a kind of change, or a file of benchmarks.
BASELINE = "#555555"
COLOURS = dict(zip(Change, (BLUE, ORANGE, PURPLE, "#C8C8C8"), strict=True))
LEGEND = {BASELINE: "Baseline"} | {colour: change.value for change, colour in COLOURS.items()}
FILE_COLOURS = ("#332288", "#D55E00", "#44AA99", "#882255", "#999933", "#8C510A", "#88CCEE")
MARKERS = "osD^vPX"
WIDTH_INCHES = 10
PHONE_INCHES = 4.1
"""The width of a report's plots. Scaled to a phone of 360 pixels, their letters are 10 high."""
_LETTERS_AN_INCH = 9
_ROW_LETTERS = 46
_LINE_INCHES = 0.16


@dataclass(frozen=True)
class Plot:
    name: str
    figure: Figure
    caption: str


@dataclass(frozen=True)
class Bar:
    label: str
    value: float | None
    interval: tuple[float, float] | None
    text: str
    colour: str


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Apply our plot style, whatever the user's matplotlibrc says. `$` starts no formula."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(
            {
                "text.parse_math": False,
                "font.size": 9,
                "axes.spines.top": False,
                "axes.spines.right": False,
                "axes.axisbelow": True,
                "grid.color": "#e4e4e4",
                "legend.frameon": False,
                "svg.fonttype": "none",
                "svg.hashsalt": "trainsweep",
            }
        )
        yield


def colour_of(row: Row) -> str:
    return BASELINE if row.is_baseline else COLOURS[row.change]


def new_figure(title: str, height_inches: float, width_inches: float = WIDTH_INCHES) -> Figure:
    heading = fitted(title, int(_LETTERS_AN_INCH * width_inches) + 2, 5)
    height = height_inches + 0.2 * (heading.count("\n") + 1)
    figure = Figure(figsize=(width_inches, height), layout="constrained")
    figure.suptitle(heading, fontweight="bold", fontsize=10, x=0.01, ha="left")
    return figure


def stacked_panels(title: str, count: int, inches_each: float) -> tuple[Figure, list[Axes]]:
    """Panels one above the other, as a phone has room for."""
    figure = new_figure(title, count * inches_each + 0.1, PHONE_INCHES)
    return figure, list(figure.subplots(count, squeeze=False)[:, 0])


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Put a legend under the plot, and make the figure higher by as much."""
    if not labels:
        return
    shown = [f" {fitted(label, 38, 3)}" for label in labels]  # a leading _ would hide one
    across = 2 if max(map(len, shown)) <= 21 else 1
    figure.legend(handles, shown, loc="outside lower left", ncols=across, columnspacing=1)
    lines = math.ceil(sum(label.count("\n") + 1 for label in shown) / across)
    figure.set_figheight(figure.get_figheight() + 0.19 * lines + 0.1)


def add_colour_legend(figure: Figure, used: Collection[str]) -> None:
    colours = [colour for colour in LEGEND if colour in used]
    add_legend(figure, [Patch(color=c) for c in colours], [LEGEND[c] for c in colours])


def fitted(text: str, width: int = 46, lines: int = 5) -> str:
    wrapped = wrap(text, width)
    return "\n".join(
        wrapped if len(wrapped) <= lines else [*wrapped[: lines - 2], "…", wrapped[-1]]
    )


def row_chart(
    title: str, labels: Sequence[str], texts: Sequence[str]
) -> tuple[Figure, Axes, list[float]]:
    """A row for each label, which stands above it with its text, and so needs no width.

    Returns the centre of each row's free band, which is 1 high.
    """
    writing, centres, y = [], [], 0.0
    for label, text in zip_longest(labels, texts, fillvalue=""):
        lines = fitted(label, _ROW_LETTERS).split("\n")
        writing += [(0, y + n + 0.5, line) for n, line in enumerate(lines)]
        y += len(lines) + (bool(text) and cell_len(lines[-1] + text) + 2 > _ROW_LETTERS)
        writing += [(1, y - 0.5, text)] if text else []
        centres.append(y + 0.6)
        y += 1.7
    figure = new_figure(title, y * _LINE_INCHES + 0.6, PHONE_INCHES)
    axes = figure.subplots()
    axes.set(ylim=(y, 0), yticks=[])
    axes.spines["left"].set_visible(False)
    for centre in centres[:-1]:  # so that a label is plainly its own bar's
        axes.axhline(centre + 0.9, color="#e4e4e4", lw=0.8)
    for x, height, line in writing:
        axes.text(
            x,
            height,
            line,
            transform=axes.get_yaxis_transform(),
            ha="right" if x else "left",
            va="center",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0},
            in_layout=False,
        )
    return figure, axes, centres


def bar_chart(title: str, bars: Sequence[Bar], unit: str) -> Figure:
    """A horizontal bar chart with intervals."""
    figure, axes, centres = row_chart(
        title, [bar.label for bar in bars], [bar.text for bar in bars]
    )
    # Two trials can give an interval many times the value, which must not flatten every bar.
    longest = max((bar.value or 0 for bar in bars), default=0) or 1
    reach = max((bar.interval[1] for bar in bars if bar.interval), default=0)
    for centre, bar in zip(centres, bars, strict=True):
        if bar.value is not None:
            axes.barh(centre, bar.value, 0.9, color=bar.colour)
            if bar.interval is not None:
                error = arms(bar.value, bar.interval)
                axes.errorbar(bar.value, centre, xerr=error, color="black", lw=1, capsize=2)
    axes.set_xlim(0, 1.03 * min(max(longest, reach), 1.6 * longest))
    axes.set_xlabel(unit)
    plain_ticks(axes.xaxis, 4)
    add_colour_legend(figure, {bar.colour for bar in bars if bar.value is not None})
    return figure


def arms(value: float, interval: tuple[float, float]) -> list[list[float]]:
    return [[max(value - interval[0], 0)], [max(interval[1] - value, 0)]]


def plain_ticks(axis: matplotlib.axis.Axis, most: int = 5) -> None:
    axis.set_major_locator(MaxNLocator(most))
    axis.set_major_formatter(lambda v, _: f"{v:,.0f}" if abs(v) >= 1000 else f"{v:.4g}")


def save(figure: Figure, stem: Path) -> str:
    """Writes `stem.png` and `stem.svg`, and returns the SVG."""
    with replacing(stem.with_name(f"{stem.name}.png")) as draft:
        figure.savefig(draft, dpi=200)
    figure.set_layout_engine("none")  # it is laid out already, and that is half the time
    with replacing(stem.with_name(f"{stem.name}.svg")) as draft:
        figure.savefig(draft, metadata={"Date": None})
        return draft.read_text(encoding="utf-8")
