"""Compares the batches that two settings deliver for the same samples.

The samples are read several times in each of two epochs, by different workers. That shows which
fields are random, how much they vary, and whether workers or epochs repeat their draws.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainsweep.plan.settings import Settings
from trainsweep.training.batches import digest, is_text, leaves
from trainsweep.training.checks.fields import Field, compare_field
from trainsweep.training.checks.finding import CannotTell, Differs
from trainsweep.training.loop import Loop
from trainsweep.training.order import Pass
from trainsweep.training.randomness import drawn_from, generator_states
from trainsweep.training.reading import fetch
from trainsweep.training.sampling import Sampling
from trainsweep.training.workload import Workload

EPOCHS = 2
_LARGEST_BATCH = 32
_MOST_VALUES = 4096  # of one field of one sample
_MATCH_TRANSFORMS = "Make batch_transform do to raw_dataset what the data set's transform does."
MakeLoop = Callable[[Workload, Settings], Loop]


def delivered(loop: Loop, batch: Any) -> list[Any]:
    """The leaves of a batch as the loss gets it."""
    transform = loop.source.workload.batch_transform
    return leaves(
        transform(batch) if loop.settings.transform_on == "device" and transform else batch
    )


def as_rows(leaf: Any, count: int) -> Tensor:
    """A leaf as numbers on the host, with a row for each sample if it has them."""
    if not isinstance(leaf, Tensor):
        items = leaf if is_text(leaf) else [leaf]
        return torch.tensor([[int(digest(item)[:12], 16)] for item in items], dtype=torch.float64)
    dense = leaf.detach().to_dense()
    rows = dense.reshape(count if dense.dim() and len(dense) == count else 1, -1)
    if rows.shape[1] > _MOST_VALUES:
        chosen = np.random.default_rng(0).choice(rows.shape[1], _MOST_VALUES, replace=False)
        rows = rows[:, torch.from_numpy(chosen).to(rows.device)]
    return rows.cpu().double().nan_to_num(0.0, 1e30, -1e30).clone()


def compare_batches(
    case: tuple[Workload, Settings],
    baseline: tuple[Workload, Settings],
    make: MakeLoop,
    samples: int,
) -> None:
    """Raise `Differs` unless the case delivers what the baseline does, for about `samples`."""
    workload, settings = baseline
    groups = _groups(workload, min(int(settings.batch_size), _LARGEST_BATCH), samples)
    loaded = case[1].transform_on == settings.transform_on
    size = len(groups[0])
    copies = (
        []
        if loaded or size < 4
        else [[key] * size for key in groups[0][: math.ceil(_LARGEST_BATCH / size)]]
    )
    # The case goes first, since a read here could open files that its workers would inherit.
    found, wanted = _read(*case, groups, copies, make), _read(*baseline, groups, copies, make)
    before = generator_states()
    if not workload.worker_init_fn:
        fetch(workload.dataset, groups[0][:1])
    remedy = remedy_for(case[1], settings)
    if [field.shape for field in found] != [field.shape for field in wanted]:
        shapes = [[field.shape for field in side] for side in (found, wanted)]
        raise Differs(f"Its samples have the shapes {shapes[0]}, not {shapes[1]}. {remedy}")
    for ours, theirs in zip(found, wanted, strict=True):
        compare_field(ours, theirs, remedy, draws=bool(drawn_from(before)), loaded=loaded)


def remedy_for(case: Settings, baseline: Settings) -> str:
    if case.transform_on != baseline.transform_on:
        return _MATCH_TRANSFORMS
    if case.data_on != baseline.data_on:
        return 'The data set changes between reads, so keep data_on = "cpu".'
    return (
        "Workers each get a copy of the data set, but share the files that it has opened. Open"
        " them on first use in each worker, or in worker_init_fn."
    )


def _groups(workload: Workload, batch_size: int, samples: int) -> list[list[Any]]:
    """Batches of keys, all of one size."""
    if workload.has_sampler:
        draw = Sampling(workload, batch_size, 0, torch.device("cpu")).draw()
        keys = draw.keys[: draw.counts[0] if draw.counts else samples].tolist()
    else:
        size = len(workload.dataset)
        keys = np.random.default_rng(0).choice(size, min(samples, size), replace=False).tolist()
    size = min(batch_size, len(keys))
    return [keys[start : start + size] for start in range(0, len(keys) - size + 1, size)]


def _read(
    workload: Workload,
    settings: Settings,
    groups: list[list[Any]],
    copies: list[list[Any]],
    make: MakeLoop,
) -> list[Field]:
    plain, groups = len(groups), groups + copies
    size, reads = len(groups[0]), min(max(settings.num_workers, 2), 4)
    keys = [key for group in groups for _ in range(reads) for key in group]
    workload = replace(workload, sampler=keys, batch_sampler=None, steps_per_epoch=None)
    loop = make(workload, replace(settings, batch_size=size))
    batches, shapes, exact = [], set[tuple[Any, ...]](), []
    for epoch in range(EPOCHS):
        for number, batch in enumerate(loop.batches(Pass(epoch))):
            found = delivered(loop, batch)
            exact = [
                not isinstance(x, Tensor) or x.dtype in (torch.int32, torch.int64) for x in found
            ]
            shapes.add((number // reads, *(tuple(getattr(x, "shape", ())) for x in found)))
            batches.append([as_rows(leaf, size) for leaf in found])
    if len(shapes) > len(groups):
        raise CannotTell("the same samples come in other shapes each time that they are read")
    fields = []
    names = list(batch) if isinstance(batch, Mapping) and len(batch) == len(exact) else []
    for number, rows in enumerate(zip(*batches, strict=True)):
        width = max(row.shape[1] for row in rows)  # a collate may pad each batch to its own
        padded = torch.stack([torch.nn.functional.pad(r, (0, width - r.shape[1])) for r in rows])
        values = padded.unflatten(0, (EPOCHS, len(groups), reads)).transpose(1, 2)
        fields.append(
            Field(
                name=f"field {names[number] if names else number!r} of its batches",
                values=values[:, :, :plain].flatten(2, 3),
                copies=values[:, :, plain:].flatten(0, 2),
                shape=min(shapes)[number + 1],
                is_exact=exact[number],
            )
        )
    return fields
