"""Compares what two settings get from a stream, whose samples cannot be asked for by index."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainsweep.runtime.batches import digest, leaves
from trainsweep.runtime.checks.fields import REPEATED_DRAWS, SURE, moments
from trainsweep.runtime.checks.finding import CannotTell, Differs
from trainsweep.runtime.checks.reads import SPLIT_STREAM, as_rows

_SECONDS = 4.0, 0.5  # for the first epoch, and for the start of the second
_KEPT_SAMPLES = 4096
_PACKING = " If each worker packs its own share into blocks, pack before splitting."


@dataclass
class StreamEpoch:
    samples: int = 0
    is_whole: bool = False
    hashes: list[str] = field(default_factory=list)
    means: list[Tensor] = field(default_factory=list)
    """For each sample, each field's mean and spread."""

    @property
    def repeated_share(self) -> float:
        return 1 - len(set(self.hashes)) / len(self.hashes)


Arrival = tuple[int, Any, list[str]]
"""A batch's size, the batch, and its samples' hashes if they were taken before `collate`."""


def read_stream(
    arrivals: Callable[[int], Iterable[Arrival]], size: int | None
) -> list[StreamEpoch]:
    """Read the starts of two epochs. `size` is the length that the stream gives, if it has one."""
    epochs = [StreamEpoch() for _ in _SECONDS]
    for number, (epoch, seconds) in enumerate(zip(epochs, _SECONDS)):
        deadline = None
        for count, batch, hashes in arrivals(number):
            deadline = deadline or time.monotonic() + seconds
            epoch.samples += count
            if len(epoch.hashes) < _KEPT_SAMPLES or number == 0:
                rows = [as_rows(leaf, count).expand(count, -1) for leaf in leaves(batch)]
                epoch.hashes += hashes or [digest([own[n] for own in rows]) for n in range(count)]
                pairs = [torch.stack([r.mean(1), r.std(1, correction=0)], -1) for r in rows]
                epoch.means.append(torch.stack(pairs, 1))
            if time.monotonic() > deadline or epoch.samples > 2 * (size or math.inf):
                break
        else:
            epoch.is_whole = True
    return epochs


def with_hashes(collate: Callable[[Any], Any], samples: list[Any]) -> Arrival:
    """For a collate that may pad: workers group a stream's samples anew, to other widths."""
    hashes = list(map(digest, samples))
    return len(hashes), collate(samples), hashes


def compare_streams(
    case: list[StreamEpoch],
    baseline: list[StreamEpoch],
    remedy: str,
    *,
    length: int | None,
    workers: tuple[int, int],
    slack: int,
    loaded: bool = True,
    is_part: bool = False,
) -> None:
    """Raise `Differs` unless the case's epoch holds what the baseline's does.

    `workers` are the case's and the baseline's, and `slack` the samples that they may drop.
    `loaded` says that both sides transform alike, and `is_part` that the stream outlasts an epoch.
    """
    (found, found_next), (wanted, wanted_next) = case, baseline
    whole, other_workers = found.is_whole and wanted.is_whole, workers[0] != workers[1]
    is_shared = other_workers and workers[0] > 1
    size = wanted.samples if wanted.is_whole else max(length or 0, wanted.samples)
    known = wanted.is_whole or length
    if known and (
        found.samples > size + slack or (found.is_whole and found.samples < wanted.samples - slack)
    ):
        count = f"{found.samples:,}" if found.is_whole else f"at least {found.samples:,}"
        raise Differs(
            f"An epoch gives it {count} samples, and the baseline {size:,}. {SPLIT_STREAM}"
        )
    chance = max(SURE * math.sqrt(wanted.repeated_share / len(wanted.hashes)), 0.05)
    if (
        other_workers
        and found.repeated_share > wanted.repeated_share + min(chance if whole else 1, 0.3)
        and len(wanted.hashes) >= len(found.hashes) / 2
    ):
        raise Differs(
            f"{found.repeated_share:.0%} of its samples are repeats."
            f" {SPLIT_STREAM} {REPEATED_DRAWS}"
        )
    if _begins_alike(found, found_next) and not _begins_alike(wanted, wanted_next):
        raise Differs(f"Each epoch repeats the same random draws. {REPEATED_DRAWS}")
    if not (whole and Counter(found.hashes) == Counter(wanted.hashes)):
        ours, theirs = torch.cat(found.means), torch.cat(wanted.means)
        if ours.shape[1:] != theirs.shape[1:]:
            raise Differs(f"Its batches have other fields than the baseline's. {remedy}")
        is_random = not _begins_alike(wanted, wanted_next)
        error = (ours.var(0) / len(ours) + theirs.var(0) / len(theirs)).sqrt()
        least = 0.1 * theirs[..., 1:].mean(0) + 0.1 * theirs.std(0) + 1e-6
        apart = (ours.mean(0) - theirs.mean(0)).abs() > torch.maximum(SURE * error, least)
        # The start of a sorted stream differs from a worker's share of it, and that is no fault.
        if apart.any() and (whole or is_random or not other_workers):
            number = int(apart.any(-1).nonzero()[0])
            words = moments(ours[:, number, 0], theirs[:, number, 0])
            raise Differs(
                f"In field {number} of its batches, the samples' means have {words}. {remedy}"
            )
        if whole and not is_random and loaded and not slack:
            raise Differs(f"An epoch gives it other samples than the baseline. {remedy}{_PACKING}")
        if whole and is_random and is_part and is_shared:
            raise CannotTell("an epoch is a part of the stream, so it hides how workers split it")
    if is_shared and not whole:
        raise CannotTell("an epoch of the stream is too long to count whether the workers split it")


def _begins_alike(first: StreamEpoch, second: StreamEpoch) -> bool:
    count = min(len(first.hashes), len(second.hashes))
    return first.hashes[:count] == second.hashes[:count]
