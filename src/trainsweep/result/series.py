"""Histories: a value for each run, and how a folder of results gives one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from trainsweep.errors import InputError
from trainsweep.result.records import Result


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
                unit = "" if case.unit in (None, "sample") else f" (in {case.unit}s)"
                points[machine, case.id + unit, quantity].append(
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
