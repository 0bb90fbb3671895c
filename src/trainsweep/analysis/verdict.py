"""The gate's test of one reading, where larger is worse."""

import bisect
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from trainsweep.analysis.gaps import (
    SHARE_OF_TWO,
    Gap,
    noise_score,
    paired_gap,
    pooled_gap,
    sample_of,
    unpaired_gap,
)

SUITE_ALPHA = 0.005
"""The chance that any interval in a suite of unchanged cases lies wholly on the worse side."""
FIRST_REPEATS = 3
"""The trials a side that come before the first of a series of tests."""
MOST_REPEATS = 1000
_NO_SPREAD = 1e-9
_UNLIKE_SCORE = 2.8  # equal noise passes it once in 200
_LEAST_MEAN_SCORE = 0.4  # in a very large suite, a slight difference is beyond chance and harmless

Sides = tuple[tuple[float, ...], tuple[float, ...]]
"""A reading's values before and after."""


@dataclass(frozen=True)
class Judgement:
    verdict: str
    """`regressed`, `improved`, `unchanged` or `unclear`."""
    change: float
    """From one side's median to the other's."""
    threshold: float
    low: float | None = None
    high: float | None = None
    """The interval of the change. None where the noise is unknown or nil."""
    detectable: float | None = None
    """The smallest change for the worse that these data could have shown."""
    repeats_needed: int | None = None
    """For an unclear reading, if its change and noise are as they seem. None if over the limit."""


def alpha_at(repeats: int) -> float:
    """The share of the error rate for a test after this many trials, when any count may be tested.

    The shares from 3 trials on sum to 1, so no rule for when to stop can raise the error rate.
    """
    count = max(repeats, FIRST_REPEATS)
    return 2 / (count * (count - 1))


def equally_noisy(suite: Iterable[Sides]) -> bool:
    """Whether the two sides show the same noise, over these cases together.

    Three noisy trials can agree by luck. Those of twenty cases cannot all do so.
    """
    scores = [_noise_score(sides) for sides in suite if min(map(len, sides)) > 1]
    limit = max(_UNLIKE_SCORE * math.sqrt(len(scores)), _LEAST_MEAN_SCORE * len(scores))
    return abs(sum(scores)) <= limit


@functools.lru_cache(maxsize=4096)
def _noise_score(sides: Sides) -> float:
    return noise_score(*map(sample_of, sides))


@functools.lru_cache(maxsize=4096)  # after each new pair of trials, all other cases are as before
def judge(
    sides: Sides, threshold: float, alpha: float, *, alike: bool = True, paired: bool = False
) -> Judgement:
    """Test a reading with a t-test on the logarithms, one-sided at `alpha`. Needs three values.

    `alike` is false where other cases show unequal noise. With `paired`, the sides took turns.
    """
    old, new = map(sample_of, sides)
    change, fewest = change_in(sides), min(map(len, sides))
    alike = alike and equally_noisy([sides])
    gaps = [unpaired_gap(old, new, alike=alike) if fewest > 1 else pooled_gap(old, new)]
    if gaps[0].error < _NO_SPREAD:
        return by_threshold(change, threshold)
    if paired and (by_pass := paired_gap(old, new)):
        gaps, alpha = [*gaps, by_pass], alpha * SHARE_OF_TWO
    reach, gap = min((gap.reach(alpha), gap) for gap in gaps)
    shown = math.log1p(change)

    def interval(reach: float) -> tuple[float, float]:
        return min(gap.size - reach, shown), max(gap.size + reach, shown)

    def settles(count: int) -> bool:
        # A side with one value has no variance of its own, and is taken to have the other's.
        variance = (old.variance + new.variance) * (1 if fewest > 1 else 2)
        later = [Gap(0, math.sqrt(variance / count), (count - 1) * (2 if alike else 1))]
        later += [Gap(0, g.error * math.sqrt((g.freedom + 1) / count), count - 1) for g in gaps[1:]]
        return (
            _verdict(shown, *interval(min(g.reach(alpha) for g in later)), threshold) != "unclear"
        )

    verdict, needed = _verdict(shown, *interval(reach), threshold), None
    if verdict == "unclear":
        counts = range(fewest + 1, MOST_REPEATS + 1)
        place = bisect.bisect_left(counts, True, key=settles)
        needed = counts[place] if place < len(counts) else None
    low, high, detectable = (math.expm1(min(x, 50)) for x in (*interval(reach), reach))
    return Judgement(verdict, change, threshold, low, high, max(detectable, threshold), needed)


def change_in(sides: Sides) -> float:
    return median(sides[1]) / median(sides[0]) - 1


def by_threshold(change: float, threshold: float) -> Judgement:
    gap = math.log1p(change)
    return Judgement(_verdict(gap, gap, gap, threshold), change, threshold)


def _verdict(gap: float, low: float, high: float, threshold: float) -> str:
    limit = math.log1p(threshold) + 1e-12
    if gap > limit and low > 0:
        return "regressed"
    if gap < -limit and high < 0:
        return "improved"
    return "unchanged" if high <= limit else "unclear"
