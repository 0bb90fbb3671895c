"""The gap between two sets of trials, and its noise. All on logarithms: noise is proportional."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy import special

SHARE_OF_TWO = 0.7
"""The share of the error rate for each of two tests, where the sharper is taken. They err mostly
on the same data, so each can have over half. `scripts/check_gate.py` measures the result."""
_LEAST_STALL, _PLAIN_STALL = math.log(1.1), math.log(1.5)
_TRIALS_FOR_EACH_STALL = 8
_LEAST_PAIRED_NOISE = 0.01  # a few pairs can agree by luck, so pairing alone never claims less
_LEAST_VARIANCE = 0.001**2  # below this, which side is the steadier does not matter


class Sample(NamedTuple):
    """One side's logarithms. The figures leave its stalls out."""

    logs: tuple[float, ...]
    stalls: tuple[int, ...]
    """The places of the stalled trials in `logs`."""
    size: int
    mean: float
    variance: float


class Gap(NamedTuple):
    """An estimate of how far the second side lies above the first."""

    size: float
    error: float
    freedom: float

    def reach(self, alpha: float) -> float:
        """How far noise takes the estimate to one side, with the chance `alpha`."""
        return t_quantile(self.freedom, 1 - alpha) * self.error

    @property
    def p_value(self) -> float:
        if not self.error:
            return float(self.size == 0)
        return 2 * float(special.stdtr(self.freedom, -abs(self.size) / self.error))


@functools.lru_cache(maxsize=32768)  # a case is compared with its baseline and with other files
def sample_of(values: tuple[float, ...]) -> Sample:
    logs = tuple(map(math.log, values))
    stalls = _stalls(logs)
    kept = [log for place, log in enumerate(logs) if place not in stalls]
    return Sample(logs, stalls, len(kept), *moments(kept))


def _stalls(logs: Sequence[float]) -> tuple[int, ...]:
    """Find the trials that are far slower than all the rest: one, or at most one in eight."""
    if len(logs) < 3 or max(logs) - min(logs) < _LEAST_STALL:
        return ()
    ordered = sorted(logs)
    for kept in range(len(logs) - max(len(logs) // _TRIALS_FOR_EACH_STALL, 1), len(logs)):
        mean, variance = moments(ordered[:kept])
        spread = math.sqrt(variance * (1 + 1 / kept))
        # Two or three trials put almost nothing beyond chance, so a plain stall needs less.
        limit = min(t_quantile(kept - 1, 0.9995) * spread, max(_PLAIN_STALL, 6 * spread))
        if ordered[kept] - mean > max(limit, _LEAST_STALL):
            return tuple(place for place, log in enumerate(logs) if log >= ordered[kept])
    return ()


def pooled_gap(first: Sample, second: Sample) -> Gap:
    """Student's estimate, which takes both sides to be equally noisy. Needs three values in all."""
    freedom = first.size + second.size - 2
    variance = sum(side.variance * (side.size - 1) for side in (first, second)) / freedom
    error = math.sqrt(variance * (1 / first.size + 1 / second.size))
    return Gap(second.mean - first.mean, error, freedom)


def unpaired_gap(first: Sample, second: Sample, *, alike: bool | None = None) -> Gap:
    """Estimate the gap with each side's own noise. Needs two values a side.

    Sides that are `alike` in noise get twice the degrees of freedom of the smaller side, and
    others get those of the smaller side alone, which is safe whatever the noise. If it is not
    known, Welch's formula chooses between the two: that holds at 5%, but not far out in the tail.
    """
    one, other = first.variance / first.size, second.variance / second.size
    fewer, more = sorted((first.size, second.size))
    freedom: float = fewer - 1
    if alike:
        freedom = min(fewer + more, 2 * len(first.logs), 2 * len(second.logs)) - 2
    elif alike is None and one + other:
        welch = (one + other) ** 2 / (one**2 / (first.size - 1) + other**2 / (second.size - 1))
        # A small side that looks steady by luck must not borrow the large side's certainty.
        freedom = min(welch, (fewer - 1) * (1 + fewer / more))
    return Gap(second.mean - first.mean, math.sqrt(one + other), freedom)


def paired_gap(first: Sample, second: Sample) -> Gap | None:
    """Estimate the gap pass by pass, which cancels shared drift. None with under two passes."""
    stalls = {*first.stalls, *second.stalls}
    passes = enumerate(zip(first.logs, second.logs, strict=False))
    gaps = [other - one for place, (one, other) in passes if place not in stalls]
    if len(gaps) < 2:
        return None
    mean, variance = moments(gaps)
    least = min(first.variance + second.variance, _LEAST_PAIRED_NOISE**2)
    return Gap(mean, math.sqrt(max(variance, least) / len(gaps)), len(gaps) - 1)


def noise_score(first: Sample, second: Sample) -> float:
    """How much noisier the second side is, as a normal score. Needs two values a side."""
    ratio = max(second.variance, _LEAST_VARIANCE) / max(first.variance, _LEAST_VARIANCE)
    score = float(special.ndtri(special.fdtr(second.size - 1, first.size - 1, ratio)))
    return min(max(score, -4), 4)


def moments(values: Sequence[float]) -> tuple[float, float]:
    """The mean and the variance, which is 0 for one value."""
    mean = math.fsum(values) / len(values)
    return mean, math.dist(values, [mean] * len(values)) ** 2 / max(len(values) - 1, 1)


@functools.lru_cache(maxsize=4096)
def t_quantile(freedom: float, probability: float) -> float:
    return float(special.stdtrit(freedom, probability))
