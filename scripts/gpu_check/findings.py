"""From results and the checks' output to a target's value and verdict."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_check.commands import Done
from gpu_check.state import Finding
from trainsweep.analysis.table import long_table
from trainsweep.result.read import read_results

Row = dict[str, Any]


def measured_rows(file: Path) -> list[Row]:
    """The long table's rows that have a rate, in the plan's order. None if there is no file."""
    rows = long_table(read_results([file]), {})[1] if file.exists() else []
    return [row for row in rows if row["status"] == "ok"]


def judged(row: Row, value: str, met: bool) -> Finding:
    """A verdict, unless the row's trials cannot carry one."""
    if row["disturbed"]:
        return Finding(value, why="its trials were disturbed")
    if row["checked"] is False:
        return Finding(value, why="the case did not train as its baseline does")
    if row["trials"] < 2:
        return Finding(value, why="one trial is too few")
    return Finding(value, met)


def rate(row: Row) -> str:
    low, high = row["samples_per_second_low"], row["samples_per_second_high"]
    interval = f"; 95%: {low:,.0f} to {high:,.0f}" if low and high else ""
    return f"{row['samples_per_second']:,.0f} samples/s ({row['trials']} trials{interval})"


def share_of(row: Row, yardstick: float, least: float, most: float = math.inf) -> Finding:
    share = row["samples_per_second"] / yardstick
    value = f"{share:.1%}: {rate(row)} against {yardstick:,.0f}"
    return judged(row, value, least <= share <= most)


def printed_verdicts(done: Done, names: Sequence[str]) -> Finding:
    """From the lines of a `check_*.py` script, which exits 1 on a miss as it does on an error."""
    pattern = r"^({}: [^;\n]*);.*: (met|MISSED)$"
    lines = [re.search(pattern.format(re.escape(name)), done.output, re.M) for name in names]
    found = [line for line in lines if line]
    if len(found) < len(names):
        raise done.failure()
    return Finding("; ".join(line[1] for line in found), all(line[2] == "met" for line in found))
