"""`trainsweep report`."""

from pathlib import Path
from typing import Annotated

from trainsweep.cli.options import Files, Prices, option


def report(
    files: Files,
    out: Annotated[Path, option("DIR", "For index.html and the plots.")],
    prices: Prices = None,
) -> None:
    """Write a page that explains the results and works offline, with each plot as PNG and SVG."""
    from trainsweep.analysis.pooling import columns
    from trainsweep.analysis.prices import read_prices
    from trainsweep.result.read import read_results

    machines = columns(read_results(files))
    per_hour = read_prices(prices or (), machines)
    from trainsweep.report.page import write_report

    print(write_report(machines, per_hour, out))
