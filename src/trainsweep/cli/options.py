"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


def option(metavar: str, help: str, *flags: str, min: float | None = None) -> Any:
    """An option that takes a value. Without `flags`, it is named after its parameter."""
    return typer.Option(*flags, metavar=metavar, help=help, min=min)


_WORKLOAD = "A built-in name, FILE.py or FILE.py:FUNCTION."
Data = Annotated[Path | None, option("PATH", "The data set.")]
Device = Annotated[str, option("D", "auto, cpu, cuda or cuda:N.")]
Files = Annotated[
    list[Path], typer.Argument(metavar="FILE...", help="Result files, or folders of them.")
]
WorkloadName = Annotated[str, typer.Argument(metavar="WORKLOAD", help=_WORKLOAD)]
WorkloadUnlessCommand = Annotated[str | None, typer.Argument(metavar="[WORKLOAD]", help=_WORKLOAD)]
OneValue = Annotated[list[str] | None, option("KEY=V", "A setting, or args.NAME.", "--set")]
Prices = Annotated[
    list[str] | None, option("LABEL=PER_HOUR", "Adds the cost per million samples.", "--price")
]


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    CSV = "csv"
    JSON = "json"


Form = Annotated[Format, typer.Option("--format", case_sensitive=False, help="How to print it.")]
Overrides = Annotated[
    list[str] | None, option("KEY=V1,V2", "Values that replace a key in every grid.", "--set")
]
WholeEpochs = Annotated[
    bool, typer.Option("--whole-epochs", help="Time whole epochs, however long they are.")
]
Repeats = Annotated[int | None, option("N", "Trials for each case.")]
AllowWrite = Annotated[
    list[str] | None, option("PATH", "Where a command's trials may write for real.")
]
SetupTimeout = Annotated[
    float | None, option("SECONDS", "To reach the first step. For a command, 120 by default.")
]
AllowNetwork = Annotated[
    bool, typer.Option("--allow-network", help="Let a command's trials reach the network.")
]


class TableOrJson(StrEnum):
    TABLE = "table"
    JSON = "json"


TableOrJsonOption = Annotated[
    TableOrJson, typer.Option("--format", case_sensitive=False, help="How to print it.")
]
