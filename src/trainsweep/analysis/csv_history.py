"""Histories from a CSV file, as people and spreadsheets write it."""

import csv
import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from trainsweep.analysis.dates import oldest_first
from trainsweep.errors import InputError
from trainsweep.result.series import Point, Series
from trainsweep.textfile import read_text, warn

Row = dict[str, str]
_GAPS = ("", "na", "n/a", "nan", "null", "none", "-", "#n/a", "#div/0!", "#value!", "#ref!")
_SUMMARIES = ("total", "sum", "average", "mean", "median")
_NUMBER = re.compile(r"#? ?[-+.,]?\d[\d.,' eE+-]*")
# For each decimal mark: the pattern of a number, and the translation that `float` can read.
_CONVENTIONS: dict[str, tuple[str, dict[int, str | None]]] = {
    ".": (r"([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][-+]?\d+)?", {ord(","): None}),
    ",": (r"([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][-+]?\d+)?", {ord("."): None, ord(","): "."}),
}


def read_csv_series(path: Path) -> list[Series]:
    """Read a `value` column, with any `commit`, `case` and date. Undated rows are oldest first."""
    rows, delimiter = _read_rows(path)
    texts = {n: row["value"] for n, row in rows.items() if row["value"].lower() not in _GAPS}
    if not texts:
        raise InputError(f"{path}: its value column is empty.")
    values = _numbers(texts, delimiter, path)
    cases = defaultdict(list)
    for line, row in rows.items():
        cases[row.get("case") or path.stem].append(line)
    others = (name for name in rows[min(rows)] if name not in ("value", "case", "commit"))
    columns = {name: {line: row[name] for line, row in rows.items()} for name in others}
    ordered = oldest_first(columns, list(cases.values()), str(path))
    series = []
    for case, lines in zip(cases, ordered, strict=True):
        points = [
            Point(index, values[line], rows[line].get("commit") or None)
            for index, line in enumerate(lines)
            if line in values
        ]
        series += [Series(case, "value", points)] if points else []
    return series


def _read_rows(path: Path) -> tuple[dict[int, Row], str]:
    """Return the rows by their line, and the delimiter."""
    lines = io.StringIO(read_text(path, limit_mb=200)).readlines()
    rows, left_out = {}, []
    try:
        start, delimiter, header = _find_header(lines, path)
        reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            cells, line = [_plain(cell) for cell in cells], start + 1 + reader.line_num
            if not any(cells) or _names(cells[: len(header)]) == header:
                continue
            row = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
            is_summary = cells[0].lower().rstrip(":") in _SUMMARIES and header[0] != "case"
            if is_summary or _is_comment(cells[0], header[0], row["value"]):
                left_out += [line] if _NUMBER.fullmatch(row["value"]) else []
            elif any(cells[len(header) :]):
                raise InputError(f"{path}: line {line} has more cells than the header.")
            else:
                rows[line] = row
    except csv.Error as error:
        raise InputError(f"{path}: it is not CSV: {error}.") from None
    if left_out:
        kind = "a comment or a total"
        more = f", and so are {len(left_out) - 1} more" if left_out[1:] else ""
        warn([f"{path}: line {left_out[0]} has a value, but is left out as {kind}{more}."])
    return rows, delimiter


def _is_comment(first: str, column: str, value: str) -> bool:
    """Whether a row is a comment. A name may start with # too, as pull request #108 does."""
    if not first.startswith("#") or first.lower() in _GAPS:
        return False
    if column == "value" or re.match(r"#+( \D|$)|# ?\d+[-/.]\d+[-/.]\d", first):
        return True
    return not (
        re.fullmatch(r"# ?\d+", first) or _NUMBER.fullmatch(value) or value.lower() in _GAPS[1:]
    )


def _plain(cell: str) -> str:
    """The cell with one form for each letter and space, so that names that look alike are equal."""
    if not (cell.isascii() and cell.isprintable()):
        letters = unicodedata.normalize("NFC", cell)
        cell = "".join(letter for letter in letters if letter.isprintable() or letter.isspace())
    return " ".join(cell.split())


def _names(cells: Sequence[str]) -> list[str]:
    """Column names in lower case, in words, and without the # that numpy puts before them."""
    spaced = (re.sub(r"(?<=[a-z])(?=At\b)|_|^#(?=.)", " ", _plain(cell)) for cell in cells)
    return [name.strip().lower() for name in spaced]


def _find_header(lines: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and names. Title lines may come before it."""
    for number, line in sorted(enumerate(lines[:50]), key=lambda item: item[1].startswith("#")):
        for delimiter in "\t;,|":  # tab first: in a lone column, commas belong to the numbers
            header = _names(
                next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            )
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
        if not 1e-100 < best.get(line, 0) < 1e100:
            raise InputError(
                f'{path}: line {line}: "{cell:.40}" is not a number above 0 like the others.'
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
