"""Reading a month, a week, a quarter or a half-year, as in 2026-03, 2026-W12 or Q1 2026."""

import re
from datetime import datetime

_YEAR = r"(?P<year>(?:19|20)\d\d)"
_PART = r"(?P<kind>[mqh]|[ck]?w|week ?)?(?P<number>\d\d?)"
_FORMS = (
    rf"{_YEAR}(?:[-/_ ]|(?=[a-z])){_PART}",
    rf"{_PART}[-/_ ]{_YEAR}",
    rf"{_YEAR}(?P<kind>)(?P<number>\d\d)",
    rf"(?P<kind>)(?P<number>\d\d)\.{_YEAR}",
)
_PATTERNS = [re.compile(form) for form in _FORMS]
_MONTHS_IN = {"": 1, "m": 1, "q": 3, "h": 6}


def start_of_period(text: str) -> datetime | None:
    """The first day of the period that the text names. None if it names none."""
    found = next(filter(None, (pattern.fullmatch(text.lower()) for pattern in _PATTERNS)), None)
    if found is None:
        return None
    year, kind, number = int(found["year"]), found["kind"] or "", int(found["number"])
    try:
        if kind in _MONTHS_IN:
            return datetime(year, 1 + (number - 1) * _MONTHS_IN[kind], 1)
        return datetime.fromisocalendar(year, number, 1)
    except ValueError:
        return None
