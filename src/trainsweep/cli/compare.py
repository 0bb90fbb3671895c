"""`trainsweep compare`."""

import gc
import sys

from trainsweep.cli.options import Files, Form, Format, Prices


def compare(files: Files, form: Form = Format.TABLE, prices: Prices = None) -> None:
    """Compare machines and cases. CSV and JSON give a row for each file and case."""
    from trainsweep.result.read import no_collection

    with no_collection():
        _compare(files, form, prices)
        gc.freeze()


def _compare(files: Files, form: Form, prices: Prices) -> None:
    from trainsweep.analysis.pooling import columns
    from trainsweep.analysis.prices import read_prices
    from trainsweep.analysis.table import long_table
    from trainsweep.report import blocks
    from trainsweep.report.comparison import comparison_blocks
    from trainsweep.report.export import to_csv
    from trainsweep.result.files import strict_json
    from trainsweep.result.read import read_results

    results = read_results(files)
    results = results if form in (Format.CSV, Format.JSON) else columns(results)
    per_hour = read_prices(prices or (), results)
    if form is Format.CSV:
        sys.stdout.write(to_csv(*long_table(results, per_hour)))
    elif form is Format.JSON:
        print(strict_json(long_table(results, per_hour)[1]))
    else:
        found = comparison_blocks(results, per_hour, narrow=form is Format.TABLE)
        blocks.show(found, as_markdown=form is Format.MARKDOWN)
