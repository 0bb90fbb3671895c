"""Standing in for a script's loader: data on the device, or transforms for each batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import own_copy, to_device
from trainsweep.runtime.datasets import epoch_followers, fetch, is_stream
from trainsweep.runtime.held import Held
from trainsweep.runtime.keeping import USES_ITERATOR, DataGuard, Impure, changes_data
from trainsweep.runtime.loaders import DRAWN, sampler_copy
from trainsweep.runtime.randomness import default_generator, drawn_from, generator_states

_FOR_WORKLOADS = ", or give the workload raw_dataset and batch_transform"
_IF_RANDOM = 'For stock torchvision transforms, also set transform_on = "device".'


@dataclass(frozen=True)
class Room:
    """Where data may be kept."""

    device: torch.device
    free_host_bytes: int
    cache: str | None = None
    """A folder that a run's trials share."""
    deadline: float = math.inf
    """On the monotonic clock: when the trial's budget ends."""


class StandIn:
    def __init__(
        self, loader: Any, ways: Collection[str], room: Room, keys: Sequence[int] | None = None
    ) -> None:
        """`ways` are among `USUAL_WAYS`. It holds only `keys`. Raises `Unsupported`."""
        if is_stream(loader.dataset) or loader.batch_sampler is None:
            raise Unsupported("Its data set is a stream, or makes its own batches.")
        self.dataset, self._room = loader.dataset, room
        self.held: Held | None = None
        self.doubt: str | None = None
        """Why it could change the training, as a clause."""
        self._read: Callable[[Sequence[int]], Any] | None = None
        self._transform: Callable[[Any], Any] | None = None
        self._draws: torch.Tensor | None = None
        self._reuses = "reuse_batch" in ways
        if loader.num_workers and changes_data(loader.worker_init_fn) and not self._reuses:
            raise Unsupported("Its worker_init_fn would not reach the data set's copy.")
        self.guard = DataGuard(loader.dataset)
        if self.guard.has_iterator and not self._reuses:
            raise Unsupported(f"Its data set {USES_ITERATOR}, which reading ahead would use up.")
        with self.guard.undone():
            first: Sequence[Any] = next(iter(sampler_copy(loader)), [])
            if "transform_on" in ways:
                self.dataset, self._transform = derived(loader, room.device)
            if self._reuses:
                batch = to_device(loader.collate_fn(fetch(self.dataset, first)), room.device)
                self._read = lambda _: own_copy(batch)
        if "data_on" in ways and not self._reuses:
            self._hold(loader, first, keys)
        elif self.guard.has_generators:
            self.doubt = "the data set has a generator of its own, which its copy would share"
        self.doubt = self.doubt or self.guard.doubt

    @property
    def needs_workers(self) -> bool:
        return self._read is None

    def _hold(self, loader: Any, first: Sequence[Any], keys: Sequence[int] | None) -> None:
        if not all(hasattr(key, "__index__") for key in first):
            raise Unsupported("Its sampler asks for other keys than the samples' numbers.")
        device, cache = self._room.device, self._room.cache if keys is None else None
        on_gpu, everything = device.type == "cuda", range(len(loader.dataset))
        free = torch.cuda.mem_get_info(device)[0] if on_gpu else self._room.free_host_bytes
        if self.dataset is not loader.dataset:
            self.guard = DataGuard(loader.dataset, self.dataset)
        self.held = Held(self.dataset, keys or everything, loader.collate_fn, device)
        alone = not loader.num_workers
        self.held.fill(
            self.guard,
            free,
            remedy=lambda: _IF_RANDOM,
            keeps_effects=alone,
            cache=cache,
            deadline=self._room.deadline,
        )
        self._read, collate = self.held.batch, DataGuard(loader.collate_fn)
        with collate.undone():
            before = generator_states()
            self._read(keys[:2] if keys else first)
            if not alone and (drawn_from(before) or (collate.has_generators and collate.changed())):
                self.doubt = (
                    "its collate_fn would draw from the script's generators, not a worker's"
                )

    def start(self, loader: Any, start: Callable[[Any], Any], *, draws: bool = True) -> Any:
        """Start a pass. `draws` says whether the script's own loader would draw a seed for it."""
        if self._read is None:
            iterator = start(loader)
        else:
            generator = loader.generator or torch.default_generator
            state = generator.get_state()
            iterator = _Iterator(loader, self._read, self._reuses)
            if not draws:
                generator.set_state(state)
        if self._draws is None and self._transform is not None:
            own = torch.Generator(self._room.device)
            self._draws = own.manual_seed(iterator._base_seed).get_state()
        return iterator

    def finish(self, batch: Any) -> Any:
        """Transform a batch, with draws that leave the script's shuffles and dropout alone."""
        if self._transform is None:
            return batch
        assert self._draws is not None
        generator = default_generator(self._room.device)
        scripts = generator.get_state()
        generator.set_state(self._draws)
        batch = self._transform(batch if self._read else to_device(batch, self._room.device))
        self._draws = generator.get_state()
        generator.set_state(scripts)
        return batch


class _Iterator(_BaseDataLoaderIter):
    """Draws its keys and its seed exactly as the loader's own iterator would."""

    def __init__(self, loader: Any, read: Callable[[Sequence[int]], Any], reuses: bool) -> None:
        super().__init__(loader)
        self._read, self._reuses, self._collate = read, reuses, loader.collate_fn

    def _next_data(self) -> Any:
        keys = self._next_index()  # type: ignore[no-untyped-call]
        if self._reuses:  # so the batch's rows are counted, and not these keys
            vars(self).pop(DRAWN, None)
        try:
            return self._read(keys)
        except (Unsupported, TypeError):  # a rare batch fails on the GPU, or has other keys
            return self._collate(fetch(self._dataset, keys))


def is_random(loader: Any) -> bool:
    """Whether its first samples show that reading them again would give others."""
    guard = DataGuard(loader.dataset)
    try:
        with guard.undone():
            read = partial(fetch, loader.dataset, next(iter(sampler_copy(loader)))[:2])
        guard.read(read, read, keeps_effects=False)
    except Exception as error:
        return isinstance(error, Impure)
    return False


def derived(loader: Any, device: torch.device) -> tuple[Any, Callable[[Any], Any]]:
    """The loader's data set without its random transforms, and those for a batch."""
    from trainsweep.runtime.derived.derive import derive  # it needs torchvision

    if loader.collate_fn is not default_collate:
        raise Unsupported("Its collate_fn would get the images before their transforms.")
    if epoch_followers(loader.dataset):
        raise Unsupported("The data set has a set_epoch, which would not reach its copy.")
    try:
        return derive(loader.dataset, device)
    except Unsupported as refusal:
        raise Unsupported(str(refusal).replace(_FOR_WORKLOADS, "")) from None
