"""What all plots share: colours, labels that fit, bar charts, and saving."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from trainsweep.plan.axes import Change
from trainsweep.report.blocks import wrap
from trainsweep.result.files import replacing

# Okabe and Ito's colours, which stay apart under each kind of colour blindness.
BLUE, ORANGE, PURPLE, GREY = "#0072B2", "#E69F00", "#CC79A7", "#999999"
SERIES = (BLUE, ORANGE, "#009E73", PURPLE, "#56B4E9", "#D55E00", "#000000")
MARKERS = "osD^vPX"
COLOURS = dict(zip(Change, (BLUE, ORANGE, PURPLE, GREY), strict=True))
WIDTH_INCHES = 10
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


def new_figure(title: str, height_inches: float) -> Figure:
    heading = fitted(title, 90, 3)
    height = height_inches + 0.2 * (heading.count("\n") + 1)
    figure = Figure(figsize=(WIDTH_INCHES, height), layout="constrained")
    figure.suptitle(heading, fontweight="bold", fontsize=10, x=0.01, ha="left")
    return figure


def fitted(text: str, width: int = 46, lines: int = 5) -> str:
    wrapped = wrap(text, width)
    return "\n".join(
        wrapped if len(wrapped) <= lines else [*wrapped[: lines - 2], "…", wrapped[-1]]
    )


def row_chart(
    title: str, labels: Sequence[str], texts: Sequence[str], least: float = 1
) -> tuple[Figure, Axes, list[float]]:
    """A row for each label, as high as its lines need. Its text stands right of the plot."""
    shown = [fitted(label) for label in labels]
    heights = [max(label.count("\n") + 1, least) + 0.8 for label in shown]
    centres = [end - height / 2 for end, height in zip(accumulate(heights), heights, strict=True)]
    figure = new_figure(title, sum(heights) * _LINE_INCHES + 1.0)
    axes = figure.subplots()
    axes.set_yticks(centres, shown)
    axes.set_ylim(sum(heights), 0)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    if any(texts):
        right = axes.secondary_yaxis("right")
        right.set_yticks(centres, list(texts))
        right.tick_params(length=0)
        right.spines["right"].set_visible(False)
    return figure, axes, centres


def bar_chart(title: str, bars: Sequence[Bar], unit: str, legend: Mapping[str, str]) -> Figure:
    """A horizontal bar chart with intervals. `legend` maps each colour to its name."""
    figure, axes, centres = row_chart(
        title, [bar.label for bar in bars], [bar.text for bar in bars]
    )
    # Two trials can give an interval many times the value, which must not flatten every bar.
    longest = max((bar.value or 0 for bar in bars), default=0) or 1
    reach = max((bar.interval[1] for bar in bars if bar.interval), default=0)
    for centre, bar in zip(centres, bars, strict=True):
        if bar.value is not None:
            axes.barh(centre, bar.value, 1.2, color=bar.colour)
            if bar.interval is not None:
                error = arms(bar.value, bar.interval)
                axes.errorbar(bar.value, centre, xerr=error, color="black", lw=1, capsize=2)
    axes.set_xlim(0, 1.03 * min(max(longest, reach), 1.6 * longest))
    axes.set_xlabel(unit)
    plain_ticks(axes.xaxis)
    used = {bar.colour for bar in bars}
    handles = [Patch(color=colour, label=name) for colour, name in legend.items() if colour in used]
    if len(handles) > 1:
        figure.legend(handles=handles, loc="outside lower center", ncols=4)
    return figure


def arms(value: float, interval: tuple[float, float]) -> list[list[float]]:
    return [[max(value - interval[0], 0)], [max(interval[1] - value, 0)]]


def plain_ticks(axis: matplotlib.axis.Axis, most: int = 5) -> None:
    axis.set_major_locator(MaxNLocator(most))
    axis.set_major_formatter(lambda v, _: f"{v:,.0f}" if abs(v) >= 1000 else f"{v:.4g}")


def say_missing(axes: Axes, text: str) -> None:
    label = fitted(text, 30)
    axes.text(0.5, 0.5, label, ha="center", va="center", transform=axes.transAxes, color="#555555")
    axes.set(xticks=[], yticks=[])


def save(figure: Figure, stem: Path) -> str:
    """Writes `stem.png` and `stem.svg`, and returns the SVG."""
    with replacing(stem.with_name(f"{stem.name}.png")) as draft:
        figure.savefig(draft, dpi=110)
    figure.set_layout_engine("none")  # it is laid out already, and that is half the time
    with replacing(stem.with_name(f"{stem.name}.svg")) as draft:
        figure.savefig(draft, metadata={"Date": None})
        return draft.read_text(encoding="utf-8")
