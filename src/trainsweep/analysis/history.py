"""Lasting steps and slow drift in a series."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from trainsweep.analysis.gaps import pooled_gap, sample_of
from trainsweep.analysis.segments import best_cuts
from trainsweep.result.series import Point, Series

LEAST_RUNS = 3
"""The runs that a new level must last to count as a step."""
_WINDOW = 30
_ALPHA = 0.001
_LEAST_DRIFT_RUNS = 8
_CLOSE_RUNS = 10
Logs = NDArray[np.float64]
Move = tuple[int, int]
"""The first run that has left a level, and the first that is at the next. Mostly the same."""


@dataclass(frozen=True)
class Shift:
    """A step from one run to the next, or a drift between two that are far apart."""

    before: Point
    after: Point
    change: float
    first_part: Point | None = None
    """Of a step that came in parts: the first run off the old level. `after` is at the new one."""


@dataclass(frozen=True)
class History:
    series: Series
    steps: list[Shift]
    drifts: list[Shift]
    outliers: list[Point]


def analyse(series: Series, threshold: float) -> History:
    points = series.points
    if len(points) < 2 * LEAST_RUNS:
        return History(series, [], [], [])
    raw = np.log([point.value for point in points])
    # From the differences between neighbours, which steps and drift hardly touch.
    noise = max(float(np.median(np.abs(np.diff(raw)))) / 0.954, 1e-4)
    logs = _without_spikes(raw, noise)
    least = math.log1p(threshold)
    penalty = 3 * math.log(len(logs)) * noise**2
    cuts = best_cuts(logs, penalty, LEAST_RUNS)
    moves = [(cut, cut) for cut in cuts if _is_step(logs, cuts, cut, least)]
    # Parts that follow closely come first, so that a small shift far away does not blur them.
    for farthest in (_CLOSE_RUNS, len(logs)):
        for parts in _runs_of_cuts(logs, cuts, moves, farthest):
            if _is_move_in_parts(logs, cuts, parts, least, penalty):
                moves = sorted([*moves, (parts[0], parts[-1])])
    edges = [0, *itertools.chain(*moves), len(logs)]
    levels = list(zip(edges[::2], edges[1::2], strict=True))
    steps, drifts = [], []
    for (start, first), (last, end) in itertools.pairwise(levels):
        change = math.expm1(_height(*_sides(logs, start, (first, last), end)))
        shift = Shift(points[first - 1], points[last], change)
        if last - first >= _LEAST_DRIFT_RUNS and _is_slope(logs, cuts, (first, last), penalty):
            drifts.append(shift)
        else:
            steps.append(shift if first == last else replace(shift, first_part=points[first]))
    drifts += [
        Shift(points[a], points[b - 1], math.expm1(rise))
        for a, b in levels
        if abs(rise := _rise(logs[a:b])) >= least
    ]
    drifts.sort(key=lambda drift: drift.before.index)
    outliers = list(itertools.compress(points, logs != raw))
    return History(series, steps, drifts, outliers)


def _without_spikes(logs: Logs, noise: float) -> Logs:
    """Replace each value that lies far outside both its neighbours with the nearer of them."""
    padded = np.pad(logs, 1, mode="reflect")
    between = np.median([padded[:-2], logs, padded[2:]], axis=0)
    return np.where(np.abs(logs - between) > 4 * noise, between, logs)


def _sides(logs: Logs, start: int, move: Move, end: int) -> tuple[Logs, Logs]:
    first, last = move
    return logs[max(start, first - _WINDOW) : first], logs[last : min(end, last + _WINDOW)]


def _around(cuts: Sequence[int], move: Move, count: int) -> tuple[int, Move, int]:
    """The move, between the cuts on either side of it."""
    start = max((cut for cut in cuts if cut < move[0]), default=0)
    return start, move, min((cut for cut in cuts if cut > move[1]), default=count)


def _height(before: Logs, after: Logs) -> float:
    return float(np.median(after) - np.median(before))


def _differ(before: Logs, after: Logs, least: float, count: int) -> bool:
    """Whether two levels are far apart, and significantly so among `count` possible cuts."""
    if abs(_height(before, after)) < least:
        return False
    # A new level of three runs says too little of its own noise, so it borrows the old level's.
    gap = pooled_gap(*(sample_of(tuple(np.exp(side))) for side in (before, after)))
    return gap.p_value < _ALPHA / count


def _is_step(logs: Logs, cuts: Sequence[int], cut: int, least: float) -> bool:
    """Whether a cut is large, significant, and fits better than a slope."""
    before, after = _sides(logs, *_around(cuts, (cut, cut), len(logs)))
    if not _differ(before, after, least, len(logs)):
        return False
    both = np.concatenate([before, after])
    return _error_of_levels(both, [len(before)]) < _error_of_slope(both)


def _runs_of_cuts(
    logs: Logs, cuts: Sequence[int], moves: Sequence[Move], farthest: int
) -> list[list[int]]:
    """Neighbouring cuts that go the same way, are in no move, and at most `farthest` apart."""
    runs: list[list[int]] = []
    going = 0.0
    for cut in cuts:
        taken = any(first <= cut <= last for first, last in moves)
        way = 0 if taken else np.sign(_height(*_sides(logs, *_around(cuts, (cut, cut), len(logs)))))
        if way and way == going and cut - runs[-1][-1] <= farthest:
            runs[-1].append(cut)
        else:
            runs.append([cut])
        going = way
    return [run for run in runs if len(run) > 1]


def _is_move_in_parts(
    logs: Logs, cuts: Sequence[int], parts: Sequence[int], least: float, penalty: float
) -> bool:
    """Whether small cuts add up to a change between two levels, and are not one long slope."""
    start, move, end = _around(cuts, (parts[0], parts[-1]), len(logs))
    sides = _sides(logs, start, move, end)
    # The edge of a long drift can look like a few runs at a level.
    brief = move[1] - move[0] > _CLOSE_RUNS and min(map(len, sides)) < _LEAST_DRIFT_RUNS
    if brief or not _differ(*sides, least, len(logs)):
        return False
    as_levels = _error_of_levels(logs[start:end], [cut - start for cut in parts])
    return as_levels + penalty * len(parts) < _error_of_slope(logs[start:end])


def _is_slope(logs: Logs, cuts: Sequence[int], move: Move, penalty: float) -> bool:
    """Whether the runs inside a move lie on a slope rather than on stairs."""
    first, last = move
    inside, stairs = logs[first:last], [cut - first for cut in cuts if first < cut < last]
    as_levels = _error_of_levels(inside, stairs) + penalty * len(stairs)
    return _error_of_slope(inside) + penalty / 2 < as_levels


def _error_of_levels(logs: Logs, cuts: Sequence[int]) -> float:
    return float(sum(level.var() * len(level) for level in np.split(logs, cuts)))


def _error_of_slope(logs: Logs) -> float:
    places = np.arange(len(logs))
    return float(np.sum((logs - np.polyval(np.polyfit(places, logs, 1), places)) ** 2))


def _rise(logs: Logs) -> float:
    """The change along the linear trend from the first run to the last, or 0 if not significant."""
    if len(logs) < _LEAST_DRIFT_RUNS or np.ptp(logs) == 0:
        return 0.0
    trend = stats.linregress(np.arange(len(logs)), logs)
    return float(trend.slope * (len(logs) - 1)) if trend.pvalue < _ALPHA else 0.0
