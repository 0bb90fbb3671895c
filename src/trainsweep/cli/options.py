"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

Data = Annotated[Path | None, typer.Option(metavar="PATH", help="The data set.")]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
Files = Annotated[
    list[Path], typer.Argument(metavar="FILE...", help="Result files, or folders of them.")
]
WorkloadName = Annotated[
    str, typer.Argument(metavar="WORKLOAD", help="A built-in name, FILE.py or FILE.py:FUNCTION.")
]
OneValue = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=V", help="A setting, or args.NAME.")
]
Prices = Annotated[
    list[str] | None,
    typer.Option("--price", metavar="LABEL=PER_HOUR", help="Adds the cost per million samples."),
]


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    CSV = "csv"
    JSON = "json"


Form = Annotated[Format, typer.Option("--format", case_sensitive=False, help="How to print it.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=V1,V2", help="Values that replace a key in every grid."),
]
Repeats = Annotated[int | None, typer.Option(metavar="N", help="Trials for each case.")]
