"""Compares what two settings get from a stream, whose samples cannot be asked for by index."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainsweep.plan.settings import Settings
from trainsweep.runtime.batches import digest, leaves
from trainsweep.runtime.checks.fields import REPEATED_DRAWS, SURE, moments
from trainsweep.runtime.checks.finding import CannotTell, Differs
from trainsweep.runtime.checks.reads import EPOCHS, SPLIT_STREAM, as_rows
from trainsweep.runtime.datasets import length
from trainsweep.training.checks.batches import (
    MakeLoop,
    delivered,
    remedy_for,
)
from trainsweep.training.order import Pass
from trainsweep.training.workload import Workload

_SECONDS = 4.0, 0.5  # for the first epoch, and for the start of the second
_KEPT_SAMPLES = 4096
_PACKING = " If each worker packs its own share into blocks, pack before splitting."


@dataclass
class _Epoch:
    samples: int = 0
    is_whole: bool = False
    hashes: list[str] = field(default_factory=list)
    means: list[Tensor] = field(default_factory=list)
    """For each sample, each field's mean and spread."""

    @property
    def repeated_share(self) -> float:
        return 1 - len(set(self.hashes)) / len(self.hashes)


def compare_streams(
    case: tuple[Workload, Settings], baseline: tuple[Workload, Settings], make: MakeLoop
) -> None:
    """Raise `Differs` unless the case's epoch holds what the baseline's does."""
    # Workers group a stream's samples anew, and a collate may pad each group to its own width.
    by_loader = all(s.data_on == s.transform_on == "cpu" for _, s in (case, baseline))
    (found, found_next), (wanted, wanted_next) = (
        _read(*side, make, hash_early=by_loader and bool(side[0].collate))
        for side in (case, baseline)
    )
    whole = found.is_whole and wanted.is_whole
    other_workers = case[1].num_workers != baseline[1].num_workers
    is_shared = other_workers and case[1].num_workers > 1
    remedy = remedy_for(case[1], baseline[1])
    size = (
        wanted.samples if wanted.is_whole else max(length(baseline[0].dataset) or 0, wanted.samples)
    )
    # With drop_last, each worker drops a short batch of its own.
    slack = (
        int(case[1].batch_size) * case[1].num_workers
        if case[0].drop_last or case[0].steps_per_epoch
        else 0
    )
    known = wanted.is_whole or length(baseline[0].dataset)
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
        if (
            whole
            and not is_random
            and case[1].transform_on == baseline[1].transform_on
            and not slack
        ):
            raise Differs(f"An epoch gives it other samples than the baseline. {remedy}{_PACKING}")
        if whole and is_random and case[0].steps_per_epoch and is_shared:
            raise CannotTell("an epoch is a part of the stream, so it hides how workers split it")
    if is_shared and not whole:
        raise CannotTell("an epoch of the stream is too long to count whether the workers split it")


def _begins_alike(first: _Epoch, second: _Epoch) -> bool:
    count = min(len(first.hashes), len(second.hashes))
    return first.hashes[:count] == second.hashes[:count]


def _with_hashes(collate: Callable[[Any], Any], samples: list[Any]) -> tuple[Any, list[str]]:
    hashes = list(map(digest, samples))
    return collate(samples), hashes


def _read(workload: Workload, settings: Settings, make: MakeLoop, hash_early: bool) -> list[_Epoch]:
    """Two epochs. With `hash_early`, samples are told apart as they are before `collate`."""
    if hash_early and workload.collate:
        workload = replace(workload, collate=partial(_with_hashes, workload.collate))
    loop, epochs = make(workload, settings), [_Epoch() for _ in range(EPOCHS)]
    most = 2 * (length(workload.dataset) or math.inf)
    for number, (epoch, seconds) in enumerate(zip(epochs, _SECONDS, strict=True)):
        loop.source.begin(number)
        deadline = None
        for count, given in loop.feed.batches(Pass(number)):
            batch, hashes = given if hash_early else (given, None)
            deadline = deadline or time.monotonic() + seconds
            epoch.samples += count
            if len(epoch.hashes) < _KEPT_SAMPLES or number == 0:
                rows = [
                    as_rows(leaf, count).expand(count, -1)
                    for leaf in leaves(delivered(loop, batch))
                ]
                epoch.hashes += hashes or [
                    digest([field[n] for field in rows]) for n in range(count)
                ]
                pairs = [torch.stack([r.mean(1), r.std(1, correction=0)], -1) for r in rows]
                epoch.means.append(torch.stack(pairs, 1))
            if time.monotonic() > deadline or epoch.samples > most:
                break
        else:
            epoch.is_whole = True
    return epochs
