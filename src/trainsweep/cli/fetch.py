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
    from trainsweep.data import download

    wanted = replace(download.CIFAR10, urls=urls or download.CIFAR10.urls)
    try:
        print(download.fetch(wanted, out, min(timeout, _LONGEST_WAIT_SECONDS)))
    except download.DownloadFailed as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        raise typer.Exit(1) from None
