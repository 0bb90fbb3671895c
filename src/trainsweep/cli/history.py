"""`trainsweep history`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainsweep.cli.options import Form, Format, option
from trainsweep.errors import InputError
from trainsweep.textfile import printable


def history(
    path: Annotated[Path, typer.Argument(help="A folder of results, or a CSV file.")],
    form: Form = Format.TABLE,
    threshold: Annotated[str, option("5%", "The least change to report.")] = "5%",
    plot: Annotated[
        Path | None, option("FILE", "A .png or .svg file. With a table, history.png.")
    ] = None,
) -> None:
    """Find lasting steps and slow drift over many runs."""
    from trainsweep.analysis.history import analyse
    from trainsweep.analysis.pooling import distinct_runs
    from trainsweep.plan.axes import checked
    from trainsweep.plan.thresholds import percentage
    from trainsweep.report import blocks, export
    from trainsweep.report import history as report
    from trainsweep.result.files import strict_json
    from trainsweep.result.read import read_results
    from trainsweep.result.series import series_of

    least = checked(percentage, threshold, "--threshold")
    if plot and plot.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"--plot {plot}: the name must end in .png or .svg.")
    if path.is_dir() or path.suffix.lower() == ".json":
        series = series_of(distinct_runs(read_results([path])))
    else:
        from trainsweep.analysis.csv_history import read_csv_series  # pandas is slow to import

        series = read_csv_series(path)
    if not series:
        raise InputError(f"{path}: no case was measured there.")
    histories = [analyse(one, least) for one in series]
    if form is Format.JSON:
        print(strict_json(report.step_rows(histories)))
    elif form is Format.CSV:
        sys.stdout.write(export.to_csv(report.STEP_COLUMNS, report.step_rows(histories)))
    else:
        blocks.show(report.history_blocks(histories, least), as_markdown=form is Format.MARKDOWN)
        plot = plot or Path("history.png")
    if form in (Format.JSON, Format.CSV):  # these list only steps, so drift goes to stderr
        for line in report.drift_lines(histories):
            print(printable(line), file=sys.stderr)
    if plot:
        from trainsweep.report.plots.history import plot_histories

        plot_histories(histories, plot)
        print(f"Plot: {printable(plot)}", file=sys.stderr)
