"""Putting the rows of a history in the order of their dates, or of their run numbers."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from trainsweep.errors import InputError

Column = Mapping[int, str]
"""A column's cells, by their line in the file."""
Order = list[list[int]]
"""For each case, its lines."""

_DATE_NAMES = re.compile(
    r"date\b|datetime|stamp|datum|\b(ts|day|week|month|quarter|year|period|created|started|at)\b"
)
_RUN_NAMES = re.compile(r"(run|build|pipeline|index)( (id|number|no))?|#")
_LOOKS_LIKE_A_DATE = re.compile(
    r"\d{4}[-/WQ]+\d|\d+/\d+/\d|\d+\.\d+\.\d{4}|(\d+ )?[a-z]{3}.* \d{4}\b", re.I
)
_UNIX_TIME = re.compile(r"1[5-9]\d{8}(\d{3})?(\.\d+)?")
_REMEDY = "Write the dates as 2026-03-31."


def oldest_first(columns: Mapping[str, Column], cases: Order, file: str) -> Order:
    """Each case's lines, oldest first. Raises where the dates leave that open."""
    dated = [name for name, cells in columns.items() if _holds_dates(name, list(cells.values()))]
    if not dated:
        return _by_run_number(columns, cases)
    name = min(dated, key=lambda name: ("commit" in name, -len(set(columns[name].values()))))
    cells = pd.Series(columns[name])
    if name != "time" and all(":" in text for text in columns.get("time", {0: ""}).values()):
        cells += " " + pd.Series(columns["time"])
    readings = _readings(cells)
    if not (whole := [keys for keys in readings if keys.notna().all()]):
        line = min(readings, key=lambda keys: keys.isna().sum()).isna().idxmax()
        raise InputError(f'{file}: line {line}: "{cells[line]:.40}" is not a whole date. {_REMEDY}')
    first, *others = ([_sorted(lines, keys.to_dict()) for lines in cases] for keys in whole)
    if any(order != first for order in others):
        line = (whole[0] != whole[-1]).idxmax()
        raise InputError(
            f'{file}: line {line}: "{cells[line]:.40}" is ambiguous: it could be day first or month'
            f" first, and that changes the order of the runs. {_REMEDY}"
        )
    return first


def _holds_dates(name: str, cells: list[str]) -> bool:
    if name == "time":  # which may be a duration, or a time of day
        return all(map(_UNIX_TIME.fullmatch, cells)) or all(map(_LOOKS_LIKE_A_DATE.search, cells))
    is_named = _DATE_NAMES.search(name) and re.search(r"\d", "".join(cells))
    return bool(is_named) or all(map(_LOOKS_LIKE_A_DATE.match, cells))


def _readings(cells: Any) -> list[Any]:
    """Numbers, such as Unix times, are in order as they are. Only ISO dates have one reading."""
    with warnings.catch_warnings(action="ignore"):
        for exact in (
            pd.to_numeric(cells.where(~cells.str.fullmatch(r"\d\d?\.\d{4}")), errors="coerce"),
            pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce"),
            pd.to_datetime(cells + "-1", format="%G-W%V-%u", errors="coerce"),
        ):
            if exact.notna().all():
                return [exact]
        found = [
            pd.to_datetime(cells, format="mixed", dayfirst=first, utc=True, errors="coerce")
            for first in _day_first(cells)
        ]
    return [dates.where(dates.dt.year > 1900) for dates in found]


def _day_first(cells: Any) -> list[bool]:
    """The ways to read `03/04/2026` that fit the whole column."""
    pairs = cells.str.extract(r"^(\d\d?)[-/.](\d\d?)[-/.]").dropna().astype(int)
    fitting = [first for first in (False, True) if (pairs[int(first)] <= 12).all()]
    return fitting if len(pairs) and fitting else [False]


def _sorted(lines: list[int], keys: Mapping[int, Any]) -> list[int]:
    """Runs of the same day keep the direction that the file has."""
    return sorted(lines[::-1] if keys[lines[0]] > keys[lines[-1]] else lines, key=keys.__getitem__)


def _by_run_number(columns: Mapping[str, Column], cases: Order) -> Order:
    for name, cells in columns.items():
        if _RUN_NAMES.fullmatch(name) and all(
            re.fullmatch(r"#?\d{1,18}", c) for c in cells.values()
        ):
            numbers = {line: int(text.lstrip("#")) for line, text in cells.items()}
            return [_sorted(lines, numbers) for lines in cases]
    return cases
