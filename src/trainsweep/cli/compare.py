"""`trainsweep compare`."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from trainsweep.cli.options import Files


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    CSV = "csv"
    JSON = "json"


def compare(
    files: Files,
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.TABLE,
) -> None:
    """Show result files. CSV and JSON give the long table: a row for each file and case."""
    from trainsweep.analysis.table import long_table
    from trainsweep.report import blocks
    from trainsweep.report.export import to_csv
    from trainsweep.report.ranked import ranked_blocks
    from trainsweep.result.files import strict_json
    from trainsweep.result.read import read_results

    results = read_results(files)
    if form is Format.CSV:
        sys.stdout.write(to_csv(*long_table(results)))
    elif form is Format.JSON:
        print(strict_json(long_table(results)[1]))
    else:
        parts = [block for result in results for block in ranked_blocks(result)]
        if form is Format.MARKDOWN:
            sys.stdout.write(blocks.markdown(parts))
        else:
            blocks.show(parts)
