"""A DataLoader's options: reading them, and making a copy of a loader that has others."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler

WORKER_OPTIONS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers")
DRAWN = "_trainsweep_drawn"
"""The attribute in which an iterator has the keys of the batches that it has yet to deliver."""
USUAL_WAYS = {"transform_on": "cpu", "data_on": "cpu", "reuse_batch": False}
"""The settings that replace a part of a loader's work, each with its value where it does not."""


def options_of(loader: Any) -> dict[str, Any]:
    sizes = (getattr(sampler, "batch_size", None) for sampler in batch_samplers(loader))
    size = next((size for size in sizes if isinstance(size, int)), None)
    return {"batch_size": size, **{name: getattr(loader, name, None) for name in WORKER_OPTIONS}}


def batch_samplers(loader: Any) -> Iterator[Any]:
    """A loader's batch sampler, and those that it wraps."""
    sampler = loader.batch_sampler
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "batch_sampler", None)


def can_resize(loader: Any) -> bool:
    """Whether it is torch's own sampler that makes its batches."""
    return type([None, *batch_samplers(loader)][-1]) is BatchSampler


def resize(loader: Any, options: Mapping[str, Any]) -> None:
    """Give the loader itself the batch size among these options, if that can be done."""
    if options.get("batch_size") and can_resize(loader):
        for holder in (loader, *batch_samplers(loader)):
            if isinstance(vars(holder).get("batch_size"), int):
                vars(holder)["batch_size"] = options["batch_size"]


def with_options(loader: Any, options: Mapping[str, Any], **fields: Any) -> Any:
    """A copy with any worker options among these. It shares the data set and the sampler."""
    own = {name: options.get(name, getattr(loader, name)) for name in WORKER_OPTIONS}
    if own["num_workers"]:
        own["prefetch_factor"] = own["prefetch_factor"] or 2
    else:
        own.update(prefetch_factor=None, persistent_workers=False, timeout=0)
    clone = object.__new__(type(loader))
    vars(clone).update(vars(loader), **own, **{"_iterator": None, **fields})
    return clone


def sampler_copy(loader: Any) -> Any:
    """A copy of the batch sampler, which can be drawn from without moving the script's on."""
    return copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})


def sets_size(options: Mapping[str, Any]) -> bool:
    return "batch_size" in options


def with_size(options: Mapping[str, Any], seen: int) -> dict[str, Any]:
    """The options with the size that a batch was seen to have, if they give none."""
    return {**options, "batch_size": options["batch_size"] or seen}
