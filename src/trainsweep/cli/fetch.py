"""`trainsweep fetch`."""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.cli.options import option
from trainsweep.textfile import printable


class DataSet(StrEnum):
    CIFAR10 = "cifar10"


def fetch(
    name: Annotated[DataSet, typer.Argument(metavar="cifar10", case_sensitive=False)],
    out: Annotated[Path, option("DIR", "Where to put it.")] = Path("data"),
    urls: Annotated[
        list[str] | None, option("URL", "A mirror to use in place of the usual sources.", "--url")
    ] = None,
    timeout: Annotated[float, option("SECONDS", "The time that each source gets.", min=0.1)] = 900,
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

        def progress(url: str, size: int) -> None:
            if not size:
                console.print(f"Fetching {printable(url)}")
            bar.update(task, completed=size)

        try:
            path = download.fetch(wanted, out, timeout, progress)
        except download.DownloadFailed as error:
            print(f"error: {printable(error)}", file=sys.stderr)
            raise typer.Exit(1) from None
    print(path)
