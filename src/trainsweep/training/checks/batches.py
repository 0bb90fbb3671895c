"""Compares the batches that two settings of a workload deliver for the same samples."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from trainsweep.plan.settings import Settings
from trainsweep.runtime.checks import streams
from trainsweep.runtime.checks.fields import Field
from trainsweep.runtime.checks.reads import (
    LARGEST_BATCH,
    SHARED_FILES,
    Groups,
    compare_fields,
    copies_of,
    in_groups,
    read_fields,
)
from trainsweep.runtime.datasets import fetch, length
from trainsweep.runtime.randomness import drawn_from, generator_states
from trainsweep.training.loop import Loop
from trainsweep.training.order import Pass
from trainsweep.training.sampling import Sampling
from trainsweep.training.workload import Workload

_MATCH_TRANSFORMS = "Make batch_transform do to raw_dataset what the data set's transform does."
MakeLoop = Callable[[Workload, Settings], Loop]


def delivered(loop: Loop, batch: Any) -> Any:
    """A batch as the loss gets it."""
    transform = loop.source.workload.batch_transform
    return transform(batch) if loop.settings.transform_on == "device" and transform else batch


def compare_batches(
    case: tuple[Workload, Settings],
    baseline: tuple[Workload, Settings],
    make: MakeLoop,
    samples: int,
) -> None:
    """Raise `Differs` unless the case delivers what the baseline does, for about `samples`."""
    workload, settings = baseline
    groups = _groups(workload, min(int(settings.batch_size), LARGEST_BATCH), samples)
    loaded = case[1].transform_on == settings.transform_on
    copies = [] if loaded else copies_of(groups)
    # The case goes first, since a read here could open files that its workers would inherit.
    found, wanted = _read(*case, groups, copies, make), _read(*baseline, groups, copies, make)
    before = generator_states()
    if not workload.worker_init_fn:
        fetch(workload.dataset, groups[0][:1])
    remedy = remedy_for(case[1], settings)
    compare_fields(found, wanted, remedy, draws=bool(drawn_from(before)), loaded=loaded)


def remedy_for(case: Settings, baseline: Settings) -> str:
    if case.transform_on != baseline.transform_on:
        return _MATCH_TRANSFORMS
    if case.data_on != baseline.data_on:
        return 'The data set changes between reads, so keep data_on = "cpu".'
    return SHARED_FILES


def _groups(workload: Workload, batch_size: int, samples: int) -> Groups:
    if workload.has_sampler:
        draw = Sampling(workload, batch_size, 0, torch.device("cpu")).draw()
        keys = draw.keys[: draw.counts[0] if draw.counts else samples].tolist()
    else:
        size = len(workload.dataset)
        keys = np.random.default_rng(0).choice(size, min(samples, size), replace=False).tolist()
    return in_groups(keys, batch_size)


def _read(
    workload: Workload, settings: Settings, groups: Groups, copies: Groups, make: MakeLoop
) -> list[Field]:
    def feeder(batches: Groups) -> Callable[[int], Iterable[Any]]:
        keys = [key for batch in batches for key in batch]
        fixed = replace(workload, sampler=keys, batch_sampler=None, steps_per_epoch=None)
        loop = make(fixed, replace(settings, batch_size=len(batches[0])))
        return lambda epoch: (delivered(loop, batch) for batch in loop.batches(Pass(epoch)))

    return read_fields(feeder, groups, copies, settings.num_workers)


def compare_stream(
    case: tuple[Workload, Settings], baseline: tuple[Workload, Settings], make: MakeLoop
) -> None:
    """`compare_batches` for a stream, whose samples cannot be asked for by index."""
    by_loader = all(s.data_on == s.transform_on == "cpu" for _, s in (case, baseline))

    def read(workload: Workload, settings: Settings) -> list[streams.StreamEpoch]:
        if collate := by_loader and workload.collate:
            workload = replace(workload, collate=partial(streams.with_hashes, collate))
        loop = make(workload, settings)

        def arrivals(epoch: int) -> Iterator[streams.Arrival]:
            loop.begin(epoch)
            for count, batch in loop.feed.batches(Pass(epoch)):
                yield batch if collate else (count, delivered(loop, batch), [])

        return streams.read_stream(arrivals, length(workload.dataset))

    (workload, ours), theirs = case, baseline[1]
    drops = workload.drop_last or workload.steps_per_epoch  # each worker, a short batch of its own
    streams.compare_streams(
        read(*case),
        read(*baseline),
        remedy_for(ours, theirs),
        length=length(baseline[0].dataset),
        workers=(ours.num_workers, theirs.num_workers),
        slack=int(ours.batch_size) * ours.num_workers if drops else 0,
        loaded=ours.transform_on == theirs.transform_on,
        is_part=bool(workload.steps_per_epoch),
    )
