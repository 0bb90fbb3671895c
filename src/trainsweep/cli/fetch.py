"""`trainsweep fetch`."""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.cli.options import option
from trainsweep.textfile import printable

_LONGEST_WAIT_SECONDS = 1e6  # a socket refuses `inf`


class DataSet(StrEnum):
    CIFAR10 = "cifar10"


def fetch(
    name: Annotated[DataSet, typer.Argument(metavar="cifar10", case_sensitive=False)],
    out: Annotated[Path, option("DIR", "Where to put it.")] = Path("data"),
    urls: Annotated[
        list[str] | None, option("URL", "A mirror to use in place of the usual sources.", "--url")
    ] = None,
    timeout: Annotated[
        float, option("SECONDS", "Give up on a source that sends nothing for so long.", min=0.1)
    ] = 60,
) -> None:
    """Download a data set, check it, and print the path to give to --data."""
    from rich import progress as bars
    from rich.console import Console

    from trainsweep.data import download

    wanted = replace(download.CIFAR10, urls=urls or download.CIFAR10.urls)
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = bars.BarColumn(), bars.DownloadColumn(), bars.TimeRemainingColumn()
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(name, total=wanted.size_bytes)
        announced = set()

        def progress(url: str, size: int) -> None:
            if url not in announced:
                announced.add(url)
                resumed = f", after the {size:,} bytes that are here" if size else ""
                console.print(f"Fetching {printable(url)}{resumed}")
            bar.update(task, completed=size)

        try:
            path = download.fetch(wanted, out, min(timeout, _LONGEST_WAIT_SECONDS), progress)
        except download.DownloadFailed as error:
            print(f"error: {printable(error)}", file=sys.stderr)
            raise typer.Exit(1) from None
    print(path)
