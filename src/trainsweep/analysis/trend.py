"""Whether a training slows down as it goes on, and whether its memory keeps growing."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_PARTS = 6
_LEAST_SECONDS, _LEAST_STEPS = 3.0, 3 * _PARTS
_WARM_UP_SHARE = 0.05
_SLOWER = 1.3
_LEAST_GROWTH_BYTES = 48 * 2**20
_MOST_POINTS = 4096
_BESIDE_STEPS = ("validation", "checkpoint")


@dataclass
class Trend:
    """It compares six equal parts of the run, so that neither a pause nor a spike counts."""

    _steps: list[tuple[float, int, Mapping[str, float]]] = field(default_factory=list)
    _memory: list[tuple[float, Mapping[str, int | None]]] = field(default_factory=list)

    def add_steps(self, seconds: float, steps: int, phases: Mapping[str, float]) -> None:
        """Note the running totals at a moment. `phases` are seconds."""
        _append(self._steps, (seconds, steps, phases))

    def add_memory(self, seconds: float, used: Mapping[str, int | None]) -> None:
        """Note the bytes in use, by the kind of memory."""
        _append(self._memory, (seconds, used))

    def findings(self) -> dict[str, Any]:
        return {"slowdown": self._slowdown(), "memory_growth": self._growth()}

    def _slowdown(self) -> dict[str, Any] | None:
        parts = _in_parts(self._steps)
        if not parts or parts[-1][-1][1] - parts[0][0][1] < _LEAST_STEPS:
            return None
        # Each part is judged by its median stretch, so that a stall in it does not count.
        each = [_usual_step(part) for part in parts]
        if not all(each):
            return None
        totals = [sum(step.values()) for step in each]
        early, late = totals[:2], totals[-2:]
        levels_off = min(totals[1:]) > _SLOWER * early[0]
        if late[-1] < _SLOWER * early[0] or (min(late) < 1.1 * max(early) and not levels_off):
            return None
        return {
            "first_step_seconds": totals[0],
            "last_step_seconds": totals[-1],
            "phase": max(each[-1], key=lambda name: each[-1][name] - each[0][name]),
            "late_seconds": parts[-2][0][0] - self._steps[0][0],
        }

    def _growth(self) -> list[dict[str, Any]]:
        parts, found = _in_parts(self._memory), []
        for kind in parts[0][0][1] if parts else ():
            floors = [min(used[kind] or 0 for _, used in part[1:]) for part in parts]
            growth = floors[-1] - floors[0]
            rises = [after - before for before, after in itertools.pairwise(floors)]
            # An allocator that settles rises in a few steps too, as at the first validations.
            keeps_on = sum(rises[-2:]) > 0.15 * growth and sum(r > 0.08 * growth for r in rises) > 3
            if growth > _LEAST_GROWTH_BYTES and keeps_on:
                rate = growth / (parts[-1][0][0] - parts[0][0][0])
                found.append(
                    {"kind": kind, "first_bytes": floors[0], "last_bytes": floors[-1]}
                    | {"bytes_per_second": rate}
                )
        return found


def _append(points: list[Any], point: Any) -> None:
    """Keep them evenly spread, however long the run."""
    is_full = len(points) >= _MOST_POINTS // 2
    gap = (points[-1][0] - points[0][0]) / _MOST_POINTS if is_full else 0.0
    if not points or point[0] > points[-1][0] + gap:
        points.append(point)
    if len(points) > _MOST_POINTS:
        del points[1::2]


def _in_parts(points: Sequence[Any]) -> list[Sequence[Any]]:
    """Equal stretches of time after the warm-up, each with its ends. Empty if it is too short."""
    if not points or (seconds := points[-1][0] - points[0][0]) < _LEAST_SECONDS:
        return []
    start, span = points[0][0] + _WARM_UP_SHARE * seconds, (1 - _WARM_UP_SHARE) * seconds
    times = (start + span * number / _PARTS for number in range(_PARTS))
    edges = [bisect.bisect_left(points, time, key=lambda point: point[0]) for time in times]
    parts = [points[a : b + 1] for a, b in itertools.pairwise([*edges, len(points) - 1])]
    return parts if all(len(part) > 1 for part in parts) else []


def _usual_step(part: Sequence[Any]) -> dict[str, float]:
    """A step's seconds by phase, in the middle one of the part's three thirds."""
    ends = sorted({round(number * (len(part) - 1) / 3) for number in range(4)})
    steps = [
        {k: (b[2][k] - a[2][k]) / (b[1] - a[1]) for k in b[2] if k not in _BESIDE_STEPS}
        for a, b in itertools.pairwise(part[end] for end in ends)
        if b[1] > a[1]
    ]
    return (
        sorted(steps, key=lambda step: sum(step.values()))[(len(steps) - 1) // 2] if steps else {}
    )
