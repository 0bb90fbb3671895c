"""Reading the same samples several times, and comparing what two sides got for them.

The samples are read several times in each of two epochs, by different workers. That shows which
fields are random, how much they vary, and whether workers or epochs repeat their draws.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainsweep.runtime.batches import digest, is_text, leaves
from trainsweep.runtime.checks.fields import Field, compare_field
from trainsweep.runtime.checks.finding import CannotTell, Differs

EPOCHS = 2
LARGEST_BATCH = 32
_MOST_VALUES = 4096  # of one field of one sample
SPLIT_STREAM = "Split the stream among the workers, by torch.utils.data.get_worker_info()."
SHARED_FILES = (
    "Workers each get a copy of the data set, but share the files that it has opened. Open"
    " them on first use in each worker, or in worker_init_fn."
)

Groups = list[list[Any]]
"""Batches of keys, all of one size."""
Feeder = Callable[[Groups], Callable[[int], Iterable[Any]]]
"""Given the batches of keys, it returns a function that yields an epoch's batches."""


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


def in_groups(keys: list[Any], batch_size: int) -> Groups:
    size = min(batch_size, LARGEST_BATCH, len(keys))
    return [keys[start : start + size] for start in range(0, len(keys) - size + 1, size)]


def copies_of(groups: Groups) -> Groups:
    """Batches that hold one sample many times, which show whether its copies share their draws."""
    size = len(groups[0])
    return (
        [[key] * size for key in groups[0][: math.ceil(LARGEST_BATCH / size)]] if size > 3 else []
    )


def read_fields(feeder: Feeder, groups: Groups, copies: Groups, workers: int) -> list[Field]:
    plain, groups = len(groups), groups + copies
    size, reads = len(groups[0]), min(max(workers, 2), 4)
    epoch_of = feeder([group for group in groups for _ in range(reads)])
    batches, shapes, exact = [], set[tuple[Any, ...]](), []
    for epoch in range(EPOCHS):
        for number, batch in enumerate(epoch_of(epoch)):
            found = leaves(batch)
            exact = [
                not isinstance(x, Tensor) or x.dtype in (torch.int32, torch.int64) for x in found
            ]
            shapes.add((number // reads, *(tuple(getattr(x, "shape", ())) for x in found)))
            batches.append([as_rows(leaf, size) for leaf in found])
    if len(shapes) > len(groups):
        raise CannotTell("the same samples come in other shapes each time that they are read")
    fields = []
    names = list(batch) if isinstance(batch, Mapping) and len(batch) == len(exact) else []
    for number, rows in enumerate(zip(*batches)):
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


def compare_fields(
    found: list[Field], wanted: list[Field], remedy: str, *, draws: bool, loaded: bool
) -> None:
    """Raise `Differs` unless they agree. See `compare_field`."""
    if [field.shape for field in found] != [field.shape for field in wanted]:
        shapes = [[field.shape for field in side] for side in (found, wanted)]
        raise Differs(f"Its samples have the shapes {shapes[0]}, not {shapes[1]}. {remedy}")
    for ours, theirs in zip(found, wanted):
        compare_field(ours, theirs, remedy, draws=draws, loaded=loaded)
