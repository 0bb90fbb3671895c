"""A program's DataLoaders, and which of them feed its training.

A batch counts as trained on when a backward pass follows it, and as validation's when only a pass
without gradients does.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterableDataset, SequentialSampler

from trainsweep.runtime.datasets import length
from trainsweep.runtime.loaders import batch_samplers, options_of
from trainsweep.runtime.places import Place, is_users, users_frames, users_line

_MOST_RECORDS = 1000


@dataclass(eq=False)
class LoaderRecord:
    """One loader over all its passes, even if the program builds it anew for each."""

    place: Place | None
    settings: dict[str, Any]
    size: int | None
    trains: bool = False
    batches: int = 0
    wait_seconds: float = 0.0
    first: float = 0.0
    last: float = 0.0
    workers: set[int] = field(default_factory=set)
    """Their process ids."""
    begun_at: int | None = None
    """The step at which its latest pass began."""


@dataclass(eq=False)
class LoaderPass:
    """One iteration of a loader."""

    record: LoaderRecord
    loader: Any
    length: int | None
    feeding: Any = None
    """What starts the pass and finishes each batch, where a setting needs that."""
    began: Any = None
    """The tick of its start, until it proves to be training's."""
    delivered: int = 0
    spent: bool = False
    repeats: bool = False
    """Whether there has been no step since the loader's last pass began."""
    first_samples: int = 0
    start_seconds: float = 0.0
    """Until its first batch."""
    pending_samples: int = 0
    pending_batches: int = 0
    pending_seconds: float = 0.0

    def take_pending(self) -> tuple[int, int, float]:
        found = self.pending_samples, self.pending_batches, self.pending_seconds
        self.pending_samples, self.pending_batches, self.pending_seconds = 0, 0, 0.0
        return found


class Loaders:
    def __init__(self) -> None:
        self.records: dict[Any, LoaderRecord] = {}
        self._built: Counter[Any] = Counter()
        self._alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def built(self, loader: Any, caller: str) -> None:
        """Note where a loader was made. `caller` is the file that made it."""
        # The position in the line tells two calls on it apart, and the count two turns of a loop.
        site = tuple((f.f_code.co_filename, f.f_lineno, f.f_lasti) for f in users_frames())
        place = users_line(builder_of=loader)
        if not is_users(caller):  # a framework's copy of the user's loader
            twins = (other for other in self._alive.values() if other.dataset is loader.dataset)
            place = next((vars(twin)["_trainsweep"][0] for twin in twins), place)
        vars(loader)["_trainsweep"] = place, site, self._built[site], options_of(loader)
        self._built[site] += 1
        self._alive[id(loader)] = loader

    def record_of(self, loader: Any) -> LoaderRecord:
        blank = None, (), 0, options_of(loader)
        place, site, turn, settings = vars(loader).get("_trainsweep", blank)
        size = length(loader.dataset)
        key = site, turn, size, tuple(settings.values())
        if key not in self.records and len(self.records) >= _MOST_RECORDS:
            key = site, 0, None, ()
        return self.records.setdefault(key, LoaderRecord(place, settings, size))

    def begin(self, loader: Any) -> LoaderRecord:
        self._built.pop(vars(loader).get("_trainsweep", (None, ()))[1], None)
        return self.record_of(loader)

    def data_sets(self) -> int:
        """How many have a loader now."""
        return len({id(loader.dataset) for loader in self._alive.values()})

    def is_likeliest(self, loader: Any) -> bool:
        """Whether no loader that exists looks more like the training's."""
        return _likeness(loader) >= max(map(_likeness, [loader, *self._alive.values()]))


def is_shuffled(loader: Any) -> bool:
    sampler = getattr([loader, *batch_samplers(loader)][-1], "sampler", None)
    ordered = isinstance(sampler, SequentialSampler) or isinstance(loader.dataset, IterableDataset)
    return not ordered and bool(getattr(sampler, "shuffle", True))


def _likeness(loader: Any) -> tuple[bool, bool, float]:
    size = length(loader.dataset)
    return size is None or is_shuffled(loader), bool(loader.drop_last), size or float("inf")


def first_tensor(value: Any, depth: int = 3) -> torch.Tensor | None:
    """The first tensor with a dimension, at any depth. Of a mapping, its token ids come first."""
    if isinstance(value, torch.Tensor):
        return value if value.dim() else None
    if isinstance(value, Mapping):
        value = [value.get("input_ids"), *value.values()]
    if depth and isinstance(value, (tuple, list)):
        for item in value:
            if (found := first_tensor(item, depth - 1)) is not None:
                return found
    return None


def samples_in(batch: Any, keys: Any, iterator: Any) -> int:
    """The number of keys that were drawn for the batch or, failing that, its rows."""
    count = length(keys)
    if count is not None and not isinstance(iterator._dataset, IterableDataset):
        return count
    if (tensor := first_tensor(batch)) is None:
        return count or getattr(batch, "num_graphs", 1)
    if count is not None and count in tensor.shape[:2]:  # a batch may be time-major
        return count
    return min(tensor.shape[0], count or tensor.shape[0])
