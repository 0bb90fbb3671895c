"""The report: one page that works offline, and each of its plots as PNG and SVG."""

import base64
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from trainsweep.analysis.effects import slices
from trainsweep.analysis.machines import compare_machines
from trainsweep.analysis.ranking import Ranking, rank
from trainsweep.report.all_cases import all_cases
from trainsweep.report.answer import answer
from trainsweep.report.blocks import Block
from trainsweep.report.comparison import summary_blocks
from trainsweep.report.plots import bars, dots, panels, scaling
from trainsweep.report.plots.figure import Plot, save, style
from trainsweep.report.ranked import describe_machine, legend_blocks, ranking_blocks
from trainsweep.result.files import write_text
from trainsweep.result.records import Result
from trainsweep.textfile import printable

_MOST_PLOTTED = 24  # machines × workloads
_PLOT_LINK = re.compile(r'href="(\d+-[a-z-]+\.(?:png|svg))"')


@dataclass
class Section:
    title: str
    blocks: list[Block] = field(default_factory=list)
    plots: list[dict[str, str]] = field(default_factory=list)


def write_report(machines: Sequence[Result], prices: Mapping[str, float], folder: Path) -> Path:
    page = folder / "index.html"
    earlier = page.read_text(encoding="utf-8", errors="replace") if page.is_file() else ""
    sections, count = [], 0
    with style():
        for section, plots in _sections(machines, prices):
            for plot in plots:
                count += 1
                name = f"{count:02}-{plot.name}"
                svg = base64.b64encode(save(plot.figure, folder / name).encode()).decode()
                title = plot.figure.get_suptitle().replace("\n", " ")
                section.plots.append(
                    {"name": name, "svg": svg, "title": title, "caption": plot.caption}
                )
            sections.append(section)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"text": printable, "kind": lambda block: type(block).__name__}
    columns, rows = all_cases(machines, prices)
    html = environment.get_template("page.html").render(
        answer=answer(machines, prices), sections=sections, columns=columns, rows=rows
    )
    write_text(page, html)
    for stale in set(_PLOT_LINK.findall(earlier)) - set(_PLOT_LINK.findall(html)):
        (folder / stale).unlink(missing_ok=True)  # or it would pass for a plot of these results
    return page


def _sections(
    machines: Sequence[Result], prices: Mapping[str, float]
) -> Iterator[tuple[Section, list[Plot]]]:
    foreign = [machine for machine in machines if machine.foreign]
    if len(machines) > 1:
        by_workload = defaultdict(list)
        for comparison in compare_machines(machines):
            by_workload[comparison.workload].append(comparison)
        plots = [bars.machines_plot(found) for found in list(by_workload.values())[:_MOST_PLOTTED]]
        if blocks := summary_blocks(machines, prices):
            yield Section("Machines", blocks), plots
    if foreign:
        section = Section("Benchmarks", list(map(describe_machine, foreign)))
        yield section, dots.benchmark_plots(foreign)
    plotted = 0
    for machine in machines:
        for ranking in rank(machine):
            title = f"{ranking.title} on {machine.name}"
            ranked = ranking_blocks(machine, ranking, prices.get(machine.label))
            blocks = [describe_machine(machine), *ranked, *legend_blocks(machine, [ranking])]
            # A bar on its own shows nothing, unless it is all that there is.
            worth = len(ranking.rows) > 1 or (bool(ranking.rows) and not plotted)
            plotted += worth
            if plotted > _MOST_PLOTTED:
                blocks.append(f"Only the first {_MOST_PLOTTED} sections have plots.")
            plots = _plots(machine, ranking, title) if worth and plotted <= _MOST_PLOTTED else []
            yield Section(title, blocks), plots


def _plots(machine: Result, ranking: Ranking, title: str) -> list[Plot]:
    plots = [
        bars.ladder_plot(ranking, title),
        bars.ranking_plot(ranking, title),
        bars.learning_plot(machine, ranking, title),
        scaling.scaling_plot(ranking, title),
        scaling.balance_plot(ranking, title),
        dots.effects_plot(ranking, title),
        *(panels.heat_map(table, title) for table in slices(ranking)),
        panels.trade_off_plot(machine, ranking, title),
        panels.timeline_plot(ranking, title),
    ]
    return [plot for plot in plots if plot]
