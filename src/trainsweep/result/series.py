"""Histories: a value for each run, from a folder of results or from a CSV file."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from trainsweep.errors import InputError
from trainsweep.result.records import Result
from trainsweep.textfile import read_text

_GAPS = ("", "na", "n/a", "nan", "null", "none", "-", "#n/a")
# For each decimal mark: the pattern of a number, and the translation that `float` can read.
_CONVENTIONS: dict[str, tuple[str, dict[int, str | None]]] = {
    ".": (r"([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][-+]?\d+)?", {ord(","): None}),
    ",": (r"([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][-+]?\d+)?", {ord("."): None, ord(","): "."}),
}


@dataclass(frozen=True)
class Point:
    index: int
    """The run's place among all runs, from 0."""
    value: float
    commit: str | None = None
    result: Result | None = None


@dataclass(frozen=True)
class Series:
    case: str
    quantity: str
    points: list[Point]
    machine: str | None = None
    """Named only where the folder holds several."""


def series_of(results: Sequence[Result]) -> list[Series]:
    """Return each case's series, in the order of the runs, apart for each kind of machine."""
    points: dict[tuple[str, str, str], list[Point]] = defaultdict(list)
    for index, result in enumerate(sorted(results, key=_when)):
        parts = (result.machine.get(key) for key in ("gpu", "cpu", "usable_cores"))
        machine = ", ".join(str(part) for part in parts if part)
        quantity = "seconds" if result.foreign else "samples_per_second"
        commit = result.commit.get("id")
        for case in result.cases:
            if value := case.seconds if result.foreign else case.rate:
                points[machine, case.id, quantity].append(
                    Point(index, value, commit and str(commit), result)
                )
    several = len({machine for machine, _, _ in points}) > 1
    return [
        Series(case, quantity, found, machine if several else None)
        for (machine, case, quantity), found in points.items()
    ]


def _when(result: Result) -> datetime:
    try:
        moment = datetime.fromisoformat(result.datetime or "")
    except ValueError:
        raise InputError(f"{result.file}: it has no date, so its place is unknown.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def read_csv_series(path: Path) -> list[Series]:
    """Read a CSV history: oldest first, with a `value` column and maybe `commit` and `case`."""
    lines = io.StringIO(read_text(path, limit_mb=200)).readlines()
    try:
        start, delimiter, header = _find_header(lines, path)
        reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
        rows = []
        for cells in reader:
            cells, line = [cell.strip() for cell in cells], start + 1 + reader.line_num
            if any(cells[len(header) :]):
                raise InputError(f"{path}: line {line} has more cells than the header.")
            repeats_header = [cell.lower() for cell in cells[: len(header)]] == header
            if any(cells) and not repeats_header and not cells[0].startswith("#"):
                rows.append((line, dict(zip(header, cells, strict=False))))
    except csv.Error as error:
        raise InputError(f"{path}: it is not CSV: {error}.") from None
    texts = {line: row["value"] for line, row in rows if row.get("value", "").lower() not in _GAPS}
    if not texts:
        raise InputError(f"{path}: its value column is empty.")
    dates = [row.get("date", "") for _, row in rows]
    descending = dates == sorted(dates, reverse=True) != sorted(dates)
    if descending and all(re.match(r"\d{4}-\d\d-\d\d", date) for date in dates):
        raise InputError(f"{path}: its dates run from newest to oldest. Put the oldest first.")
    values = _numbers(texts, delimiter, path)
    points: dict[str, list[Point]] = defaultdict(list)
    counts: dict[str, int] = defaultdict(int)
    for line, row in rows:
        case = row.get("case") or path.stem
        if line in values:
            points[case].append(Point(counts[case], values[line], row.get("commit") or None))
        counts[case] += 1
    return [Series(case, "value", found) for case, found in points.items()]


def _find_header(lines: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and names. Title lines may come before it."""
    for number, line in enumerate(lines[:50]):
        for delimiter in "\t;,|":  # tab first: in a lone column, commas belong to the numbers
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if header.count("value") > 1:
                raise InputError(f'{path}: it has two columns called "value".')
            if "value" in header:
                return number, delimiter, header
    raise InputError(f'{path}: it has no column called "value".')


def _numbers(cells: dict[int, str], delimiter: str, path: Path) -> dict[int, float]:
    """Parse a column with one decimal mark, point or comma. Raises if the choice is ambiguous."""
    texts = {line: re.sub(r"^\+|[\s'’]", "", cell) for line, cell in cells.items()}  # noqa: RUF001
    readings = {
        mark: {
            line: float(text.translate(table))
            for line, text in texts.items()
            if re.fullmatch(pattern, text) and re.match(r"[.,]?\d", text)
        }
        for mark, (pattern, table) in _CONVENTIONS.items()
    }
    whole = [found for found in readings.values() if len(found) == len(texts)]
    decimal_comma = len(whole) == 2 and delimiter == ";"
    best = readings[","] if decimal_comma else max(readings.values(), key=len)
    for line, cell in cells.items():
        if not 0 < best.get(line, 0) < math.inf:
            raise InputError(
                f'{path}: line {line}: "{cell}" is not a number above 0 like the others.'
            )
    if len(whole) == 2 and (delimiter == ";" or any("," in text for text in texts.values())):
        scales = {line: round(math.log10(whole[0][line] / whole[1][line])) for line in texts}
        if len(set(scales.values())) > 1:  # one scale for all would change no ratio
            line = next(line for line, scale in scales.items() if scale)
            raise InputError(
                f'{path}: line {line}: "{cells[line]}" could be {whole[0][line]:g} or'
                f" {whole[1][line]:g}. Write the values without thousands separators."
            )
    return best
