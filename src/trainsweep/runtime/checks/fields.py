"""Tests of whether repeated reads of one field show the same samples and the same randomness."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trainsweep.runtime.checks.finding import Differs

_ROUNDING = 0.01  # of a field's spread, as between PIL's arithmetic and torch's
SURE = 6.0  # standard errors
_CLEARLY_RANDOM = 0.8  # the share of equal pairs of reads, below which draws plainly differ
_MORE_ALIKE = 0.25  # the least excess in such a share that counts
REPEATED_DRAWS = (
    "Draw from torch's, NumPy's or Python's global generator, which each worker seeds anew, or"
    " seed the data set's own in worker_init_fn."
)


@dataclass(frozen=True)
class Field:
    """One leaf of every batch that was read."""

    name: str
    values: Tensor
    """Shaped (epoch, read, sample, value)."""
    copies: Tensor
    """Batches that hold one sample many times, shaped (batch, copy, value). There may be none."""
    shape: tuple[int, ...]
    is_exact: bool


def moments(found: Tensor, wanted: Tensor) -> str:
    ours, theirs = (
        (f"{float(side.mean()):.3g}", f"{float(side.std(correction=0)):.3g}")
        for side in (found, wanted)
    )
    if ours == theirs:
        return "the same mean and spread, but other values in each place"
    return f"mean {ours[0]} and spread {ours[1]}, against the baseline's {' and '.join(theirs)}"


def compare_field(case: Field, baseline: Field, remedy: str, *, draws: bool, loaded: bool) -> None:
    """Raise `Differs` unless they agree.

    `draws` says that a read takes random numbers, and `loaded` that both sides transform alike.
    """
    found, wanted, name = case.values, baseline.values, baseline.name
    variance = max(float(wanted.var(correction=0)), 1e-8 * float(wanted.square().mean()), 1e-30)
    close = 0.0 if baseline.is_exact else _ROUNDING**2 * variance
    if _read_alike(wanted, "worker").mean() == 1:  # not random, or by the epoch alone
        wrong = float(((found - wanted[:, :1]).square().mean(-1) > close).double().mean())
        if wrong <= (0.15 if draws else 0):  # a rare augmentation may have shown on one side only
            return
        if _read_alike(wanted, "epoch").mean() == 1 and not (draws and wrong < 0.5):
            raise Differs(
                f"In {name}, {wrong:.0%} of the samples differ from the baseline's:"
                f" {moments(found, wanted)}. {remedy}"
            )
    for between in ("worker", "epoch") if loaded else ():
        ours, theirs = _read_alike(found, between), _read_alike(wanted, between)
        always = len(ours) >= 8 and ours.mean() == 1 and theirs.mean() < _CLEARLY_RANDOM
        if always or _surely_beyond(ours - theirs, _MORE_ALIKE):
            raise Differs(
                f"Each {between} repeats the same random draws in {name}. {REPEATED_DRAWS}"
            )
    _compare_distributions(case, baseline, variance, remedy)
    if _equal_copies(case.copies) > _equal_copies(baseline.copies) + _MORE_ALIKE:
        raise Differs(
            f"In {name}, the samples of a batch share random draws, as when a torchvision"
            " transform is given a whole batch. Make batch_transform draw for each sample."
        )


def _compare_distributions(case: Field, baseline: Field, variance: float, remedy: str) -> None:
    ours, theirs, name = case.values.flatten(0, 1), baseline.values.flatten(0, 1), baseline.name
    own, other = _mean_square_apart(ours), _mean_square_apart(theirs)
    across = torch.stack([(a - b).square().mean(-1) for a in ours for b in theirs]).mean(0)
    another = f"In {name}, samples have another distribution: {moments(ours, theirs)}. {remedy}"
    # Reads of one sample are as far from the other side's as from their own, if the means agree.
    if _surely_beyond(
        across - (own + other) / 2, max(_ROUNDING * variance, 0.05 * float(other.mean()))
    ):
        raise Differs(another)
    margin = max(0.2 * float(torch.maximum(own.mean(), other.mean())), _ROUNDING * variance)
    for word, gap in (("more", own - other), ("less", other - own)):
        if _surely_beyond(gap, margin):
            raise Differs(
                f"In {name}, a sample varies {word} between reads than in the baseline. {remedy}"
            )
    means = ours.mean((0, 2)) - theirs.mean((0, 2))
    spreads = ours.std(-1, correction=0).mean(0) - theirs.std(-1, correction=0).mean(0)
    shift = 3 * _ROUNDING * math.sqrt(variance)
    close = _ROUNDING**2 * variance
    nearer_own = (_nearer_own(ours, theirs, close) + _nearer_own(theirs, ours, close)) / 2
    shifted = any(_surely_beyond(gap, shift) for gap in (means, -means, spreads, -spreads))
    if shifted or _surely_beyond(nearer_own, _MORE_ALIKE):
        raise Differs(another)


def _read_alike(values: Tensor, between: str) -> Tensor:
    """For each sample, how often two workers, or two epochs, read it exactly alike."""
    first, second = (
        (values[:1], values[1:]) if between == "epoch" else (values[:, :1], values[:, 1:])
    )
    return (first == second).all(-1).double().mean((0, 1))


def _equal_copies(copies: Tensor) -> float:
    """The share of neighbours in a batch that are exactly alike. NaN without any."""
    return float((copies[:, 1:] == copies[:, :-1]).all(-1).double().mean())


def _nearer_own(reads: Tensor, others: Tensor, close: float) -> Tensor:
    """For each sample, 1 if each read's nearest is on its own side, and -1 if on the other."""
    votes = []
    for number, read in enumerate(reads):
        rest = [n for n in range(min(len(reads), len(others))) if n != number]
        own, other = ((side[rest] - read).square().mean(-1).amin(0) for side in (reads, others))
        votes.append((other - own).sign() * ((other - own).abs() > close))
    return torch.stack(votes).mean(0)


def _mean_square_apart(reads: Tensor) -> Tensor:
    """For each sample, the mean squared distance between two of its reads."""
    pairs = itertools.combinations(reads, 2)
    return torch.stack([(a - b).square().mean(-1) for a, b in pairs]).mean(0)


def _surely_beyond(gaps: Tensor, margin: float) -> bool:
    """Whether the samples' mean gap is over the margin, and far over its own noise."""
    if len(gaps) < 4:
        return False
    return float(gaps.mean()) > max(margin, SURE * float(gaps.std()) / math.sqrt(len(gaps)))
