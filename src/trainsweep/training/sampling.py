"""A workload's own sampler and `set_epoch`, driven so that the seed and the epoch fix the order."""

import contextlib
import operator
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainsweep.errors import InputError
from trainsweep.runtime.datasets import epoch_followers, length
from trainsweep.runtime.randomness import default_generator
from trainsweep.training.order import WARM_UP_EPOCH
from trainsweep.training.workload import Workload

_ENDLESS_FROM = 100  # times the data set's size, for a sampler that has no length
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def set_epoch(holder: Any, epoch: int) -> None:
    """Tell a data set or sampler the epoch. A trial's warm-up counts from 0, as training does."""
    for follower in epoch_followers(holder):
        follower.set_epoch(epoch % WARM_UP_EPOCH)


@dataclass(frozen=True)
class Draw:
    """What a sampler gave for one epoch."""

    keys: NDArray[Any]
    """Whole numbers, or else objects that only the data set understands."""
    counts: list[int] | None
    """Each batch's size, from a batch sampler."""


class Sampling:
    """Draws each epoch of `sampler` or `batch_sampler`, whole and once."""

    def __init__(
        self, workload: Workload, batch_size: int, seed: int, device: torch.device
    ) -> None:
        self._workload, self._batch_size = workload, batch_size
        self._seed, self._device = seed, device
        self._sampler: Any = workload.sampler
        self._latest: tuple[int, Draw] | None = None

    def draw(self, epoch: int | None = None) -> Draw:
        """Draw this epoch's samples. By default, return the latest epoch's, or the first's."""
        if self._latest is None or epoch not in (None, self._latest[0]):
            self._latest = epoch or 0, self._draw(epoch or 0)
        return self._latest[1]

    def _draw(self, epoch: int) -> Draw:
        make, steps = self._workload.batch_sampler, self._workload.steps_per_epoch
        if make and (self._sampler is None or isinstance(self._sampler, Iterator)):
            with self._seeded(0 if self._sampler is None else epoch):
                self._sampler = make(self._batch_size)
            if not hasattr(self._sampler, "__iter__"):
                raise InputError(
                    f"batch_sampler returned {type(self._sampler).__name__}. Return a batch"
                    " sampler, such as BatchSampler(sampler, batch_size, drop_last=False)."
                )
        with self._seeded(epoch):
            set_epoch(self._sampler, epoch)
            if not make:
                return Draw(_as_array(self._take(steps and steps * self._batch_size)), None)
            batches = self._take(steps)
        keys = _as_array([key for batch in batches for key in batch])
        return Draw(keys, [len(batch) for batch in batches if batch])

    def _take(self, count: int | None) -> list[Any]:
        """The sampler's first `count` entries, or all of them."""
        entries: Iterable[Any] = self._sampler
        if self._workload.batch_sampler:
            entries = map(_batch, entries)
        if count:
            return list(islice(entries, count))
        most = max(_ENDLESS_FROM * len(self._workload.dataset), length(self._sampler) or 0, 10**5)
        taken = list(islice(entries, most + 1))
        if len(taken) > most:
            raise InputError("The sampler does not end. Give the workload steps_per_epoch.")
        return taken

    @contextlib.contextmanager
    def _seeded(self, epoch: int) -> Iterator[None]:
        """Seed the global generators and the sampler's own for the block, then restore them."""
        generators = [torch.default_generator, np.random, random, *_own_generators(self._sampler)]
        if self._device.type == "cuda":
            generators.append(default_generator(self._device))
        seeds = np.random.SeedSequence([self._seed, epoch]).generate_state(len(generators))
        with contextlib.ExitStack() as restore:
            for generator, seed in zip(generators, seeds.tolist(), strict=True):
                _reseed(generator, seed, restore)
            yield


def _batch(entry: Any) -> list[Any]:
    """Copy a batch's keys, since its sampler may reuse the list."""
    try:
        return list(entry)
    except TypeError:
        raise InputError(
            f"batch_sampler's sampler gave {type(entry).__name__}, not a list of indices. Give"
            " it as `sampler`, or wrap it in torch.utils.data.BatchSampler."
        ) from None


def _as_array(keys: list[Any]) -> NDArray[Any]:
    try:
        return np.fromiter(map(operator.index, keys), np.int64, len(keys))
    except TypeError:
        return np.fromiter(keys, object, len(keys))


def _own_generators(sampler: Any, depth: int = 3) -> Iterator[Any]:
    """The random number generators that a sampler holds, or that samplers inside it do."""
    for name, value in getattr(sampler, "__dict__", {}).items():
        if isinstance(value, _GENERATORS):
            yield value
        elif depth and ("sampler" in name or isinstance(value, torch.utils.data.Sampler)):
            for inner in value if isinstance(value, list | tuple) else [value]:
                yield from _own_generators(inner, depth - 1)


def _reseed(generator: Any, seed: int, restore: contextlib.ExitStack) -> None:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        restore.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif hasattr(generator, "get_state"):
        restore.callback(generator.set_state, generator.get_state())
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)
    else:
        restore.callback(generator.setstate, generator.getstate())
        generator.seed(seed)
