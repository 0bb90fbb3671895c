"""Intervals and tests over trials. Noise in timings is proportional, so all work on logarithms."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from scipy import special

ALPHA = 0.05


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
        return self.p_value is not None and self.p_value < ALPHA


def times(ratio: float) -> str:
    return f"{ratio:,.{2 if ratio < 10 else 1}f}×" if ratio >= 0.1 else f"{ratio:.2g}×"


def rate_interval(seconds: Sequence[float]) -> tuple[float, float] | None:
    """The 95% interval of the rate (Student's t), widened if need be to hold the median."""
    if len(seconds) < 2:
        return None
    mean, squares = log_moments(seconds)
    freedom = len(seconds) - 1
    reach = t_quantile(freedom, 1 - ALPHA / 2) * math.sqrt(squares / freedom / len(seconds))
    rate = 1 / median(seconds)
    return min(math.exp(-mean - reach), rate), max(math.exp(-mean + reach), rate)


def speedup(seconds: Sequence[float], reference: Sequence[float]) -> Ratio:
    """The ratio of the median rates, with the interval and p-value of a pooled t-test.

    With three trials a side, Welch's test has too few degrees of freedom to show anything.
    """
    value = median(reference) / median(seconds)
    if len(seconds) < 2 or len(reference) < 2:
        return Ratio(value)
    (mean, squares), (other_mean, other_squares) = log_moments(seconds), log_moments(reference)
    freedom = len(seconds) + len(reference) - 2
    error = math.sqrt((squares + other_squares) / freedom * (1 / len(seconds) + 1 / len(reference)))
    gap, reach = other_mean - mean, t_quantile(freedom, 1 - ALPHA / 2) * error
    p_value = 2 * float(special.stdtr(freedom, -abs(gap) / error)) if error else float(gap == 0)
    return Ratio(
        value, min(math.exp(gap - reach), value), max(math.exp(gap + reach), value), p_value
    )


def significant_after_fdr(ratios: Sequence[Ratio]) -> list[bool]:
    """Which differences hold up among this many comparisons (Benjamini and Hochberg).

    If all cases are equally fast, any is reported in at most 1 table in 20, however long it is.
    """
    p_values = sorted(ratio.p_value for ratio in ratios if ratio.p_value is not None)
    passed = [p for rank, p in enumerate(p_values, start=1) if p < ALPHA * rank / len(p_values)]
    return [r.p_value is not None and r.p_value <= max(passed, default=-1) for r in ratios]


def log_moments(values: Sequence[float]) -> tuple[float, float]:
    """The mean of the logarithms, and the sum of their squared deviations."""
    logs = [math.log(value) for value in values]
    mean = math.fsum(logs) / len(logs)
    return mean, math.fsum((log - mean) ** 2 for log in logs)


@functools.cache
def t_quantile(freedom: float, probability: float) -> float:
    return float(special.stdtrit(freedom, probability))
