"""The report: one page that works offline, and each of its plots as PNG and SVG."""

import base64
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import markupsafe

from trainsweep.analysis.effects import slices
from trainsweep.analysis.machines import compare_machines
from trainsweep.analysis.ranking import Ranking, rank
from trainsweep.errors import InputError
from trainsweep.report.all_cases import all_cases
from trainsweep.report.answer import answer
from trainsweep.report.blocks import Block, Item, Table
from trainsweep.report.comparison import case_blocks, summary_blocks
from trainsweep.report.findings import findings
from trainsweep.report.glossary import glossary_blocks
from trainsweep.report.plots import bars, dots, panels, scaling
from trainsweep.report.plots.figure import PHONE_INCHES, Plot, save, style
from trainsweep.report.ranked import describe_machine, legend_blocks, ranking_blocks
from trainsweep.result.files import cannot_write, remove_file, write_text
from trainsweep.result.records import Result
from trainsweep.textfile import printable

_MOST_PLOTTED = 24  # machines × workloads
# Every release's page has this near its start.
_OUR_MARK, _MARK_WITHIN = '<title>trainsweep report</title>\n<link rel="icon" href="data:,">', 1000
# Earlier releases named a plot's files in links.
_PLOT_NAME = re.compile(r'(?:<figure id|href)="(\d+-[a-z-]+)(?:\.png|\.svg)?"')


@dataclass
class Section:
    title: str
    blocks: list[Block] = field(default_factory=list)
    plots: list[dict[str, Any]] = field(default_factory=list)


def write_report(machines: Sequence[Result], prices: Mapping[str, float], folder: Path) -> Path:
    page = folder / "index.html"
    earlier = earlier_page(folder)
    sections, count = [], 0
    with style():
        for section, plots in _sections(machines, prices):
            for plot in plots:
                count += 1
                section.plots.append(_saved(plot, folder / f"{count:02}-{plot.name}"))
            sections.append(section)
    html = _html(machines, prices, sections)
    write_text(page, html)
    for stale in set(_PLOT_NAME.findall(earlier)) - set(_PLOT_NAME.findall(html)):
        for kind in ("png", "svg"):  # or it would pass for a plot of these results
            remove_file(folder / f"{stale}.{kind}")
    return page


def earlier_page(folder: Path) -> str:
    """The report that the folder holds, if any. Raises if its index.html is someone else's."""
    page = folder / "index.html"
    if not page.is_file():
        return ""
    try:
        with page.open(encoding="utf-8", errors="replace") as file:
            if _OUR_MARK in (start := file.read(_MARK_WITHIN)):
                return start + file.read()
    except OSError as error:
        raise cannot_write(page, error) from None
    raise InputError(
        f"{page}: it is not a trainsweep report, so it was left as it is. Move it, or write the"
        " report to another folder with `trainsweep report FILE --out DIR`."
    )


def _saved(plot: Plot, stem: Path) -> dict[str, Any]:
    """Write the plot's files, and return what the page needs to show it."""
    return {
        "name": stem.name,
        "svg": base64.b64encode(save(plot.figure, stem).encode()).decode(),
        "title": plot.figure.get_suptitle().replace("\n", " "),
        "caption": plot.caption,
        "percent": round(100 * plot.figure.get_figwidth() / PHONE_INCHES),
    }


def _html(machines: Sequence[Result], prices: Mapping[str, float], sections: list[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"text": printable, "kind": lambda block: type(block).__name__}
    environment.filters["whole_numbers"] = _whole_numbers
    columns, lines = all_cases(machines, prices)
    tables = [block for section in sections for block in section.blocks if isinstance(block, Table)]
    return environment.get_template("page.html").render(
        answer=answer(machines, prices, spelt=True),
        machines=list(map(describe_machine, machines)),
        sections=sections,
        columns=columns,
        lines=lines,
        glossary=glossary_blocks(machines, [*(c for t in tables for c in t.columns), *columns]),
    )


def _whole_numbers(text: str) -> markupsafe.Markup:
    """The text, escaped, with each number kept on one line."""
    parts = re.split(r"(\d[\d.,–]*\d)", text)
    kept = markupsafe.Markup('<span class="figure">{}</span>')
    return markupsafe.Markup().join(
        kept.format(own) if n % 2 else own for n, own in enumerate(parts)
    )


def _sections(
    machines: Sequence[Result], prices: Mapping[str, float]
) -> Iterator[tuple[Section, list[Plot]]]:
    foreign = [machine for machine in machines if machine.foreign]
    own = [machine for machine in machines if not machine.foreign]
    if len(machines) > 1:
        by_workload = defaultdict(list)
        for comparison in compare_machines(machines):
            by_workload[comparison.workload, comparison.unit].append(comparison)
        plots = [bars.machines_plot(found) for found in list(by_workload.values())[:_MOST_PLOTTED]]
        if summary := summary_blocks(machines, prices):
            yield Section("Machines", summary), plots
    if foreign:
        ratios = case_blocks(foreign, narrow=False) if len(foreign) > 1 else []
        yield Section("Benchmarks", ratios), dots.benchmark_plots(foreign)
    plotted = 0
    for machine in machines:
        for ranking in rank(machine):
            title = f"{ranking.title} on {machine.name}"
            price = machine.price(prices)
            # With one machine, the opening has said this already.
            found = findings(machine, ranking, price) if len(own) > 1 else []
            blocks: list[Block] = list(map(Item, found))
            blocks += ranking_blocks(machine, ranking, price) + legend_blocks(machine, [ranking])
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
        scaling.scaling_plot(machine, ranking, title),
        scaling.balance_plot(machine, ranking, title),
        dots.effects_plot(ranking, title),
        *(panels.heat_map(table, ranking.unit, title) for table in slices(ranking)),
        panels.trade_off_plot(machine, ranking, title),
        panels.timeline_plot(machine, ranking, title),
    ]
    return [plot for plot in plots if plot]
