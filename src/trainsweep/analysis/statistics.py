"""Intervals and tests over trials. Noise in timings is proportional, so all work on logarithms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from trainsweep.analysis.gaps import (
    SHARE_OF_TWO,
    moments,
    paired_gap,
    sample_of,
    t_quantile,
    unpaired_gap,
)

ALPHA = 0.05
LEAST_TRIALS = 5  # within a budget. At 5% of noise, two show a gain of 1.6 in one run of four
SAME_WITHIN = 0.1
"""Two speeds count as the same if their ratio's interval reaches no further than this from 1."""
_LEAST_DIFFERENCE = 0.01


@dataclass(frozen=True)
class Ratio:
    """How many times larger one set of values is than another."""

    value: float
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    """None, like `low` and `high`, where there are too few trials to know the noise."""

    @property
    def differs(self) -> bool:
        """Whether it is beyond the noise, and far enough from 1 to call a gain or a loss."""
        is_slight = abs(self.value - 1) < _LEAST_DIFFERENCE
        return self.p_value is not None and self.p_value < ALPHA and not is_slight

    @property
    def is_same(self) -> bool:
        """Whether the trials rule out any difference that matters."""
        if self.low is None or self.high is None:
            return False
        return max(self.high, 1 / self.low if self.low else math.inf) <= 1 + SAME_WITHIN


def times(ratio: float) -> str:
    return f"{ratio:,.{2 if ratio < 10 else 1}f}×" if ratio >= 0.1 else f"{ratio:.2g}×"


def rate_interval(seconds: Sequence[float]) -> tuple[float, float] | None:
    """The 95% interval of the rate (Student's t), widened if need be to hold the median."""
    if len(seconds) < 2:
        return None
    mean, variance = moments([math.log(time) for time in seconds])
    reach = t_quantile(len(seconds) - 1, 1 - ALPHA / 2) * math.sqrt(variance / len(seconds))
    rate = 1 / median(seconds)
    return min(math.exp(-mean - reach), rate), max(math.exp(-mean + reach), rate)


def speedup(seconds: Sequence[float], reference: Sequence[float], *, paired: bool = False) -> Ratio:
    """The ratio of the median rates, with an interval and p-value that allow for unequal noise.

    With `paired`, trial n of each side is from pass n of one run, and shares that pass's drift.
    """
    value = median(reference) / median(seconds)
    if len(seconds) < 2 or len(reference) < 2:
        return Ratio(value)
    sides = sample_of(tuple(seconds)), sample_of(tuple(reference))
    gaps, share = [unpaired_gap(*sides)], 1.0
    if paired and (by_pass := paired_gap(*sides)):
        gaps, share = [*gaps, by_pass], SHARE_OF_TWO
    reach, gap = min((gap.reach(share * ALPHA / 2), gap) for gap in gaps)
    low, high = (math.exp(min(bound, 700)) for bound in (gap.size - reach, gap.size + reach))
    # A test that points the other way than the medians is no evidence for the figure shown.
    p_value = min(gap.p_value / share, 1) if gap.size * math.log(value) > 0 else 1.0
    return Ratio(value, min(low, value), max(high, value), p_value)


def significant_after_fdr(ratios: Sequence[Ratio]) -> list[bool]:
    """Which differences hold up among this many comparisons (Benjamini and Hochberg).

    If all cases are equally fast, any is reported in at most 1 table in 20, however long it is.
    """
    p_values = sorted(ratio.p_value for ratio in ratios if ratio.p_value is not None)
    passed = [p for rank, p in enumerate(p_values, start=1) if p < ALPHA * rank / len(p_values)]
    return [r.differs and (r.p_value or 0) <= max(passed, default=-1) for r in ratios]
