"""Putting the rows of a history in the order of their dates, however those are written."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from itertools import pairwise

from dateutil import parser

from trainsweep.errors import InputError
from trainsweep.result.periods import start_of_period

Column = Mapping[int, str]
"""A column's cells, by their line in the file."""
Moments = dict[int, datetime]
Order = list[list[int]]
"""For each case, its lines."""

_DATE_NAMES = re.compile(
    r"date(time)?\b|stamp|datum|fecha|month|\b(ts|day|when|created|started|finished|at)\b"
    r"|\b(week|quarter|year|period|monat|woche)\b"
)
_RUN_NAMES = re.compile(r"(run|build|pipeline|index)( (id|number|no))?|#")
_NUMERIC_DATE = re.compile(r"(\d{1,4})([-/.]) ?(\d{1,2})\2 ?(\d{1,4})(?!\d)\.?(.*)")
_MONTH = re.compile(r"(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)", re.I)
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?", re.I)
# Where the year, the month and the day stand in a date such as 03/04/26.
_CONVENTIONS = {"day first": (2, 1, 0), "month first": (2, 0, 1), "year first": (0, 1, 2)}
_NO_YEAR = datetime(4, 1, 1)  # a leap year, so that 29 February is a date
_REMEDY = "Write the dates as 2026-03-31."


def oldest_first(columns: Mapping[str, Column], cases: Order, file: str) -> tuple[Order, list[str]]:
    """Return each case's lines, oldest first, and warnings on what had to be assumed."""
    name = _date_column(columns)
    if name is None:
        return _by_run_number(columns, cases), []
    cells = _with_time_of_day(columns[name], columns)
    if name == "year" and sum(bool(_DATE_NAMES.search(other)) for other in columns) == 1:
        cells = {n: re.sub(r"^\d{4}$", r"\g<0>-01", text) for n, text in cells.items()}
    readings = {how: _read_column(cells, how) for how in _CONVENTIONS}
    most = max(map(len, readings.values()))
    if 2 * most < sum(map(bool, cells.values())):
        known = max(readings.values(), key=len)
        line, text = next((n, text) for n, text in cells.items() if text and n not in known)
        order = _by_run_number(columns, cases)
        taken = "taken as oldest first" if order == cases else "ordered by their run numbers"
        cause = f'line {line}: "{text:.40}" is not a date that can be read'
        return order, [f"{file}: {cause}, so the rows are {taken}. {_REMEDY}"]
    readings = {how: moments for how, moments in readings.items() if len(moments) == most}
    if len(readings) == len(_CONVENTIONS) and any("/" in text for text in cells.values()):
        del readings["year first"]  # rare with slashes, and it would make most dates doubtful
    return _choose(readings, cells, cases, file)


def _choose(
    readings: Mapping[str, Moments], cells: Column, cases: Order, file: str
) -> tuple[Order, list[str]]:
    """Order the rows where the readings agree, or where only one finds the file in order."""
    kept = {how: _file_order(cases, moments) for how, moments in readings.items()}
    orders = {how: kept[how] or _sorted(cases, moments) for how, moments in readings.items()}
    first, *others = orders.values()
    if all(order == first for order in others):
        if first:
            return first, []
        known = next(iter(readings.values()))
        line = next(n for n in cells if n not in known or known[n].year == _NO_YEAR.year)
        raise InputError(
            f'{file}: line {line}: "{cells[line]:.40}" is not a whole date, and the other rows are'
            f" not in order, so its place is unknown. {_REMEDY}"
        )
    line = next(n for n in cells if len({moments.get(n) for moments in readings.values()}) > 1)
    doubt = (
        f'{file}: line {line}: "{cells[line]:.40}" is ambiguous: it could be'
        f" {' or '.join(readings)}, and that changes the order of the runs."
    )
    tidy = {how: order for how, order in kept.items() if order}
    if not tidy or any(order != next(iter(tidy.values())) for order in tidy.values()):
        raise InputError(f"{doubt} {_REMEDY}")
    how, order = next(iter(tidy.items()))
    return order, [f"{doubt} It is read as {how}, by which the file is in order. {_REMEDY}"]


def _file_order(cases: Order, keys: Mapping[int, datetime] | Mapping[int, int]) -> Order | None:
    """Each case's lines as they stand or reversed, if either puts the known keys in order."""
    found = []
    for lines in cases:
        known = [keys[line] for line in lines if line in keys]
        rises = {later > earlier for earlier, later in pairwise(known) if later != earlier}  # type: ignore[operator]
        if len(rises) > 1:
            return None
        found.append(lines[::-1] if rises == {False} else lines)
    return found


def _sorted(cases: Order, moments: Moments) -> Order | None:
    """Each case's lines by date, if all have a whole one."""
    found = []
    for lines in cases:
        if any(line not in moments or moments[line].year == _NO_YEAR.year for line in lines):
            return None
        # Runs of the same day keep the direction that most of the file has.
        steps = [(moments[b] > moments[a]) - (moments[b] < moments[a]) for a, b in pairwise(lines)]
        found.append(sorted(lines[::-1] if sum(steps) < 0 else lines, key=moments.__getitem__))
    return found


def _by_run_number(columns: Mapping[str, Column], cases: Order) -> Order:
    for name, cells in columns.items():
        if _RUN_NAMES.fullmatch(name):
            found = {line: re.fullmatch(r"#?(\d{1,18})", text) for line, text in cells.items()}
            numbers = {line: int(digits[1]) for line, digits in found.items() if digits}
            return _file_order(cases, numbers) or cases
    return cases


def _date_column(columns: Mapping[str, Column]) -> str | None:
    """The column that dates the runs: known by its cells or, failing that, by its name."""
    ranks = {}
    for name, cells in columns.items():
        some = [text for text in cells.values() if text][:20]
        named = bool(_DATE_NAMES.search(name))
        dates = [text for text in some if any(_read(text, how) for how in _CONVENTIONS)]
        if not named and all(_number(text) for text in dates):
            # A number under "time" may be a duration, but durations do not come in order.
            numbers = [_number(text) or 0 for text in dates]
            steady = sorted(numbers) in (numbers, numbers[::-1]) and min(numbers, default=0) > 1e7
            dates = dates if "time" in name and steady else []
        # Versions such as 2.1.10 and names such as "may-fix" pass for dates too.
        whole = sum(bool(re.search(r"\d{4}|\d/\d+/\d", text)) for text in dates)
        readable = 2 * (len(dates) if named or "time" in name else whole) > len(some)
        if some and (readable or named):
            exact = readable and not all(
                map(start_of_period, dates)
            )  # a day says more than a month
            ranks[name] = readable, exact, named, "commit" not in name
    return max(ranks, key=ranks.__getitem__, default=None)


def _with_time_of_day(dates: Column, columns: Mapping[str, Column]) -> Column:
    """Join the dates with the time of day, where that has a column of its own."""
    times = columns.get("time", {})
    if not all(_CLOCK.fullmatch(text) for text in times.values()):
        return dates
    return {
        line: f"{text} {times[line]}" if line in times and _is_day(text) else text
        for line, text in dates.items()
    }


def _is_day(text: str) -> bool:
    return bool(text) and ":" not in text and not _number(text)


def _read_column(cells: Column, convention: str) -> Moments:
    known = {text: _read(text, convention) for text in set(cells.values())}
    return {line: moment for line, text in cells.items() if (moment := known[text])}


def _read(text: str, convention: str) -> datetime | None:
    if len(text) > 80:
        return None
    try:
        moment = _parse(text, convention)
        return moment and (moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC))
    except (ValueError, ArithmeticError):
        return None


def _parse(text: str, convention: str) -> datetime | None:
    if start := start_of_period(text):
        return start
    if number := _number(text):
        return _from_number(number)
    if found := _NUMERIC_DATE.fullmatch(text):
        # dateutil would swap the day and the month of each date that does not fit the convention.
        parts = found[1], found[3], found[4]
        places = _CONVENTIONS["year first" if len(parts[0]) == 4 else convention]
        year, month, day = (int(parts[place]) for place in places)
        text = datetime(year + 2000 * (year < 100), month, day).date().isoformat() + found[5]
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if not (found or _MONTH.search(text) or re.match(r"\d{8}[-_ T]\d{4}", text)):
            return None
    moment: datetime = parser.parse(
        text.replace("_", " "), default=_NO_YEAR, dayfirst=not text[:4].isdecimal(), tzinfos=_offset
    )
    return moment


def _offset(_: str | None, seconds: int | None) -> int | None:
    """Take a zone's offset where it is written. Its name alone is taken as UTC, with no warning."""
    return seconds


def _number(text: str) -> float | None:
    return float(text.replace(",", ".")) if re.fullmatch(r"\d+([.,]\d+)?", text) else None


def _from_number(number: float) -> datetime | None:
    """Read a spreadsheet's count of days, YYYYMMDD with any time, or Unix time in any unit."""
    if 30_000 < number < 80_000:
        return datetime(1899, 12, 30) + timedelta(days=number)
    if digits := re.fullmatch(r"((?:19|20)\d{6})(\d{4}|\d{6})?", f"{number:.0f}"):
        return datetime.fromisoformat(f"{digits[1]}T{digits[2] or '00'}")
    seconds = next((number / 1000**n for n in range(4) if 1e9 < number / 1000**n < 4e9), None)
    return datetime.fromtimestamp(seconds, UTC) if seconds else None
