"""Feeds that stand in for a program's loader: data on the device, and transforms for each batch."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import os
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainsweep.errors import Unsupported
from trainsweep.hook.observer import Observer
from trainsweep.hook.state import state_of
from trainsweep.runtime.batches import digest, map_leaves, to_device, with_leaves
from trainsweep.runtime.columns import (
    CHUNK_SAMPLES,
    FREE_MEMORY_SHARE,
    Ragged,
    bytes_in,
    stack_columns,
)
from trainsweep.runtime.datasets import epoch_followers, fetch
from trainsweep.runtime.derived.copies import with_transforms
from trainsweep.runtime.randomness import (
    default_generator,
    drawn_from,
    generator_states,
    generators_kept,
)

_CPU = torch.device("cpu")
_PROBED_SAMPLES, _WATCHED_SAMPLES = 64, 8
_FOR_WORKLOADS = ", or give the workload raw_dataset and batch_transform"

Read = Callable[[Sequence[int]], Any]
"""Makes the batch for these keys."""


class LoaderStandIn:
    def __init__(self, loader: Any, device: torch.device, *, transforms: bool) -> None:
        self.device = device
        self.read: Read | None = None
        self.reuses = False
        """Whether every batch is the first one, whatever its keys."""
        self.saved_seconds = 0.0
        """How much longer the set-up would have taken without an earlier trial's work."""
        self.kept_seconds = 0.0
        """The same for later trials, thanks to this one's."""
        self.dataset = _unread_copy(loader.dataset)
        self._fingerprint = _fingerprint(loader.dataset)
        self._state: Any = None
        self._transform: Callable[[Any], Any] | None = None
        self._clone: Any = None
        self._draws: torch.Tensor | None = None
        if transforms:
            self.dataset, self._transform = derived(loader, device)

    def require_current(self, loader: Any) -> None:
        if self.reuses:
            return
        before, self._state = self._state, state_of(loader.dataset)
        # Samples show a change in files or in global variables, which no attribute does.
        if before and (before != self._state or _fingerprint(loader.dataset) != self._fingerprint):
            raise Unsupported("The script changes its data set between epochs.")

    def start(self, loader: Any, start: Callable[[Any], Any], *, draws: bool = True) -> Any:
        """Start a pass. `draws` says whether the program's own loader would draw a seed for it."""
        if self.read is not None:
            generator = loader.generator or torch.default_generator
            state = generator.get_state()
            iterator: Any = _Iterator(loader, self.read, self.reuses)
            if not draws:
                generator.set_state(state)
        else:
            if self._clone is None or self._clone.batch_sampler is not loader.batch_sampler:
                self._clone = copy.copy(loader)
                vars(self._clone).update(dataset=self.dataset, _iterator=None)
            iterator = start(self._clone)
        if self._draws is None:
            self._draws = torch.Generator(self.device).manual_seed(iterator._base_seed).get_state()
        return iterator

    def finish(self, batch: Any) -> Any:
        """Transform a batch, with draws that leave the program's shuffles and dropout alone."""
        if self._transform is None:
            return batch
        assert self._draws is not None
        generator = default_generator(self.device)
        programs = generator.get_state()
        generator.set_state(self._draws)
        batch = self._transform(batch if self.read else to_device(batch, self.device))
        self._draws = generator.get_state()
        generator.set_state(programs)
        return batch

    def hold(self, collate: Any, keys: Sequence[int], free_bytes: int, cache: Path | None) -> None:
        """Read these samples once, and keep them on the device."""
        probed = [keys[n] for n in np.linspace(0, len(keys) - 1, _PROBED_SAMPLES, dtype=int)]
        before = generator_states()
        first, second = (_samples(self.dataset, probed) for _ in range(2))
        _require_fixed(before, digest(first) != digest(second))
        needed = len(keys) * bytes_in(first) / len(first)
        free = torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else free_bytes
        if needed > FREE_MEMORY_SHARE * free:
            raise Unsupported(
                f"The data set does not fit on the device: it needs about {needed / 2**30:,.1f}"
                f" GiB, and {free / 2**30:,.1f} GiB are free, of which training needs a share."
            )
        name = hashlib.sha256(f"{digest(first)} {len(keys)}".encode()).hexdigest()[:16]
        read = None
        if collate is default_collate:
            with contextlib.suppress(Ragged):
                read = self._columns(keys, cache and cache / f"held-{name}.pt")
        read = read or self._each_sample(keys, collate)
        _require_fixed(before, False)
        rows = None if isinstance(keys, range) else {key: row for row, key in enumerate(keys)}
        self.read = read if rows is None else lambda wanted: read([rows[key] for key in wanted])

    def _chunks(self, keys: Sequence[int]) -> Iterator[list[Any]]:
        for begin in range(0, len(keys), CHUNK_SAMPLES):
            yield _samples(self.dataset, keys[begin : begin + CHUNK_SAMPLES])

    def _columns(self, keys: Sequence[int], file: Path | None) -> Read:
        began = time.monotonic()
        if file and file.exists():
            template, columns, seconds = torch.load(file, self.device, weights_only=False)
            self.saved_seconds = seconds - (time.monotonic() - began)
        else:
            template, columns = stack_columns(self._chunks(keys), len(keys), self.device)
            if file and (seconds := time.monotonic() - began) > 1:
                with contextlib.suppress(Exception):  # a full disk costs only time
                    draft = file.with_suffix(f".{os.getpid()}")
                    torch.save((template, columns, seconds), draft)
                    draft.replace(file)
                    self.kept_seconds = seconds
        on_gpu, count = self.device.type == "cuda", len(columns[0])

        def read(wanted: Sequence[int]) -> Any:
            rows = torch.from_numpy(np.array(wanted, dtype=np.int64) % count)
            rows = rows.pin_memory().to(self.device, non_blocking=True) if on_gpu else rows
            fields = (
                column.index_select(0, rows)
                if isinstance(column, torch.Tensor)
                else column.kind(column[row] for row in wanted)
                for column in columns
            )
            return with_leaves(template, fields)

        return read

    def _each_sample(self, keys: Sequence[int], collate: Any) -> Read:
        """For a collate of the program's own, which may pad, draw or change its samples."""
        held = [to_device(sample, self.device) for chunk in self._chunks(keys) for sample in chunk]
        return lambda wanted: to_device(collate([_copy(held[row]) for row in wanted]), self.device)


class _Iterator(_BaseDataLoaderIter):
    """Draws its keys and its seed exactly as the loader's own iterator would."""

    def __init__(self, loader: Any, read: Read, reuses: bool) -> None:
        super().__init__(loader)
        self._read, self._reuses = read, reuses

    def _next_data(self) -> Any:
        keys = self._next_index()  # type: ignore[no-untyped-call]
        if self._reuses:  # so the batch's rows are counted, and not these keys
            vars(self).pop("_trainsweep_drawn", None)
        return self._read(keys)


def make_feed(
    loader: Any, jobs: Collection[str], observer: Observer, keys: Sequence[int] | None = None
) -> LoaderStandIn:
    """The stand-in that does these jobs: "hold", "transform" or "reuse". It holds only `keys`."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        raise Unsupported("Its data set is a stream, or makes its own batches.")
    if epoch_followers(loader.dataset) and "reuse" not in jobs:
        raise Unsupported("The data set has a set_epoch, which would not reach its copy.")
    device, options = _device_of(observer), observer.config.options
    with generators_kept(_CPU):
        feed = LoaderStandIn(loader, device, transforms="transform" in jobs)
        if "reuse" in jobs:
            first = fetch(feed.dataset, next(iter(sampler_copy(loader))))
            batch = to_device(loader.collate_fn(first), device)
            feed.read = lambda _: _copy(batch)
            feed.reuses = True
        elif "hold" in jobs:
            _require_whole_numbers(loader)
            cache = observer.config.cache if keys is None else None
            held = range(len(loader.dataset)) if keys is None else keys
            feed.hold(
                loader.collate_fn, held, options["free_bytes"], Path(cache) if cache else None
            )
    return feed


def derived(loader: Any, device: torch.device) -> tuple[Any, Callable[[Any], Any]]:
    """The loader's data set without its random transforms, and those for a batch."""
    if loader.collate_fn is not default_collate:
        raise Unsupported("Its collate_fn would get the images before their transforms.")
    setup = loader.worker_init_fn
    name = str(getattr(getattr(setup, "func", setup), "__name__", ""))
    if setup is not None and "seed" not in name and name != "pl_worker_init_function":
        raise Unsupported("Its worker_init_fn would not reach the data set's copy.")
    try:
        from trainsweep.runtime.derived.derive import derive

        return derive(loader.dataset, device)
    except Unsupported as refusal:
        raise Unsupported(str(refusal).replace(_FOR_WORKLOADS, "")) from None


def _device_of(observer: Observer) -> torch.device:
    """Where the model is, which may not have been called yet."""
    optimizers = (reference() for reference, _ in observer.optimizers)
    groups = (group for own in optimizers if own is not None for group in own.param_groups)
    if (weight := next((p for group in groups for p in group["params"]), None)) is not None:
        return torch.device(weight.device)
    on_gpu = torch.cuda.is_initialized() and torch.cuda.memory_allocated()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else _CPU


def _unread_copy(dataset: Any) -> Any:
    """A copy to read from, since a read may open files that workers must not share."""
    return with_transforms(dataset, lambda own: own)


def _fingerprint(dataset: Any) -> str:
    """A hash of a few samples, with every random draw the same each time."""
    keys = np.linspace(0, len(dataset) - 1, _WATCHED_SAMPLES, dtype=int).tolist()
    with generators_kept(_CPU):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        torch.default_generator.manual_seed(0)
        return digest(fetch(_unread_copy(dataset), keys))


def _samples(dataset: Any, keys: Sequence[int]) -> list[Any]:
    samples = fetch(dataset, keys)
    if not isinstance(samples, list) or len(samples) != len(keys):
        raise Unsupported("The data set's __getitems__ makes each batch as a whole.")
    return samples


def _require_fixed(before: dict[str, bytes], differs: bool) -> None:
    if differs or drawn_from(before):
        raise Unsupported(
            "Reading the data set once would freeze its random augmentation. For stock torchvision"
            ' transforms, also set transform_on = "device".'
        )


def sampler_copy(loader: Any) -> Any:
    """A copy of the batch sampler, which can be drawn from without moving the program's on."""
    return copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})


def _require_whole_numbers(loader: Any) -> None:
    if not all(hasattr(key, "__index__") for key in next(iter(sampler_copy(loader)), ())):
        raise Unsupported("Its sampler asks for other keys than the samples' numbers.")


def _copy(value: Any) -> Any:
    return map_leaves(value, lambda v: v.clone() if isinstance(v, torch.Tensor) else copy.copy(v))
