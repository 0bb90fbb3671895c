"""The gate's test of one reading, where larger is worse."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

from trainsweep.analysis.statistics import log_moments, t_quantile

SUITE_ALPHA = 0.005
"""The chance that any interval in a suite of unchanged cases lies wholly on the worse side."""
MOST_REPEATS = 1000
_NO_SPREAD = 1e-9


@dataclass(frozen=True)
class Judgement:
    verdict: str
    """`regressed`, `improved`, `unchanged` or `unclear`."""
    change: float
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
    return 2 / (max(repeats, 3) * (max(repeats, 3) - 1))


def judge(
    before: Sequence[float], after: Sequence[float], threshold: float, alpha: float
) -> Judgement:
    """A pooled t-test on the logarithms, one-sided at `alpha`. Needs three values in all."""
    (old, old_squares), (new, new_squares) = log_moments(before), log_moments(after)
    gap, freedom = new - old, len(before) + len(after) - 2
    spread = math.sqrt((old_squares + new_squares) / freedom)
    if spread < _NO_SPREAD:
        return by_threshold(math.expm1(gap), threshold)
    reach = t_quantile(freedom, 1 - alpha) * spread * math.sqrt(1 / len(before) + 1 / len(after))
    verdict, needed = _verdict(gap, reach, threshold), None
    if verdict == "unclear":
        counts = range(max(min(len(before), len(after)), 1) + 1, MOST_REPEATS + 1)

        def settles(count: int) -> bool:
            reach = t_quantile(2 * count - 2, 1 - alpha) * spread * math.sqrt(2 / count)
            return _verdict(gap, reach, threshold) != "unclear"

        place = bisect.bisect_left(counts, True, key=settles)
        needed = counts[place] if place < len(counts) else None
    low, high, detectable = (math.expm1(min(x, 50)) for x in (gap - reach, gap + reach, reach))
    return Judgement(
        verdict, math.expm1(gap), threshold, low, high, max(detectable, threshold), needed
    )


def by_threshold(change: float, threshold: float) -> Judgement:
    return Judgement(_verdict(math.log1p(change), 0, threshold), change, threshold)


def _verdict(gap: float, reach: float, threshold: float) -> str:
    limit = math.log1p(threshold) + 1e-12
    if gap > limit and gap - reach > 0:
        return "regressed"
    if gap < -limit and gap + reach < 0:
        return "improved"
    return "unchanged" if gap + reach <= limit else "unclear"
