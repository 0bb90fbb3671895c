"""Lasting steps and slow drift in a series."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import ruptures
from numpy.typing import NDArray
from scipy import stats

from trainsweep.analysis.gaps import pooled_gap, sample_of
from trainsweep.result.series import Point, Series

LEAST_RUNS = 3
"""The runs that a new level must last to count as a step."""
_WINDOW = 30
_ALPHA = 0.001
_LEAST_DRIFT_RUNS = 8
Logs = NDArray[np.float64]


@dataclass(frozen=True)
class Shift:
    """A step from one run to the next, or a drift between two that are far apart."""

    before: Point
    after: Point
    change: float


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
    scaled = (logs - logs.mean()) / noise
    search = ruptures.KernelCPD(kernel="linear", min_size=LEAST_RUNS).fit(scaled)
    ends = [0, *search.predict(pen=3 * math.log(len(logs)))]
    spans = zip(ends, ends[1:], ends[2:], strict=False)
    cuts = [b for a, b, c in spans if _is_step(logs, a, b, c, least)]
    ends = [0, *map(int, cuts), len(logs)]
    steps = [
        Shift(points[b - 1], points[b], math.expm1(_height(logs, a, b, c)))
        for a, b, c in zip(ends, ends[1:], ends[2:], strict=False)
    ]
    drifts = [
        Shift(points[a], points[b - 1], math.expm1(rise))
        for a, b in itertools.pairwise(ends)
        if abs(rise := _rise(logs[a:b])) >= least
    ]
    outliers = list(itertools.compress(points, logs != raw))
    return History(series, steps, drifts, outliers)


def _without_spikes(logs: Logs, noise: float) -> Logs:
    """Replace each value that lies far outside both its neighbours with the nearer of them."""
    padded = np.pad(logs, 1, mode="reflect")
    between = np.median([padded[:-2], logs, padded[2:]], axis=0)
    return np.where(np.abs(logs - between) > 4 * noise, between, logs)


def _sides(logs: Logs, start: int, cut: int, end: int) -> tuple[Logs, Logs]:
    return logs[max(start, cut - _WINDOW) : cut], logs[cut : min(end, cut + _WINDOW)]


def _height(logs: Logs, start: int, cut: int, end: int) -> float:
    before, after = _sides(logs, start, cut, end)
    return float(np.median(after) - np.median(before))


def _is_step(logs: Logs, start: int, cut: int, end: int, least: float) -> bool:
    """Whether a cut is large, significant among all possible cuts, and fits better than a slope."""
    before, after = _sides(logs, start, cut, end)
    # A new level of three runs says too little of its own noise, so it borrows the old level's.
    p_value = pooled_gap(*(sample_of(tuple(np.exp(side))) for side in (before, after))).p_value
    both = np.concatenate([before, after])
    places = np.arange(len(both))
    as_slope = np.sum((both - np.polyval(np.polyfit(places, both, 1), places)) ** 2)
    as_step = before.var() * len(before) + after.var() * len(after)
    sure = p_value < _ALPHA / len(logs)
    return bool(abs(_height(logs, start, cut, end)) >= least and sure and as_step < as_slope)


def _rise(logs: Logs) -> float:
    """The change along the linear trend from the first run to the last, or 0 if not significant."""
    if len(logs) < _LEAST_DRIFT_RUNS or np.ptp(logs) == 0:
        return 0.0
    trend = stats.linregress(np.arange(len(logs)), logs)
    return float(trend.slope * (len(logs) - 1)) if trend.pvalue < _ALPHA else 0.0
