"""Which samples make up each batch. It depends on the seed and the epoch, and on no setting."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainsweep.training.group import Group

WARM_UP_EPOCH = 2**20  # far from the timed epochs, whose samples it should not put in the cache


@dataclass
class Pass:
    """One pass over the data: a whole epoch, or one with part of its middle left out.

    A short pass still starts the workers, ends on the epoch's last batch and stops the workers.
    It differs from a whole epoch by a number of full updates, and by nothing else.
    """

    epoch: int
    start: float = 0.0
    """Where in the epoch's order to begin, as a share of it. The order wraps around."""
    max_updates: int | None = None
    skip_multiple: int = 1
    """Leave out a multiple of this many batches, so that workers finish as in a whole epoch."""
    skip_to: int = 0
    """Go on at about this batch of the epoch, if the pass has not got there yet."""
    length: int | None = None
    """How many batches it has, once the last has been asked of the loader."""

    def cut(self) -> None:
        """Skip to the end, from the next update that has not been asked of the loader yet."""
        self.max_updates = 0

    def is_cut_at(self, batches: int, accumulation: int) -> bool:
        return (
            self.max_updates is not None
            and batches % accumulation == 0
            and batches >= self.max_updates * accumulation
        )


@dataclass(frozen=True, kw_only=True)
class Order:
    size: int
    batch_size: int
    accumulation: int
    shuffle: bool
    drop_last: bool
    seed: int
    group: Group = field(default_factory=Group)
    keys: NDArray[Any] | None = None
    """The epoch's `size` samples, where a sampler has drawn them."""
    counts: Sequence[int] | None = None
    """Each batch's size, where a batch sampler does not keep to `batch_size`."""

    @property
    def samples(self) -> int:
        """The number of samples in one whole epoch."""
        return self.size - self.size % self.batch_size if self.drop_last else self.size

    @property
    def batches(self) -> int:
        """The number of batches in one whole epoch."""
        return len(self.counts) if self.counts else -(-self.samples // self.batch_size)

    @property
    def _body(self) -> int:
        """The samples that fill whole updates. The rest are the epoch's tail."""
        return self.size - self.size % (self.batch_size * self.accumulation)

    @property
    def _body_batches(self) -> int:
        if self.counts:
            return self.batches - self.batches % self.accumulation
        return self._body // self.batch_size

    def indices(self, plan: Pass) -> NDArray[Any]:
        """This rank's samples, batch after batch."""
        if self.counts:
            assert self.keys is not None
            parts = [self.keys[begin:end] for begin, end, _ in self._uneven_batches(plan)]
            return np.concatenate(parts)
        if self.keys is not None:
            order = self.keys.copy()
        elif self.shuffle:
            order = np.random.default_rng([self.seed, plan.epoch]).permutation(self.size)
        else:
            order = np.arange(self.size)
        if shift := int(plan.start * self._body) // self.batch_size * self.batch_size:
            order[: self._body] = np.roll(order[: self._body], -shift)
        if self.group.size == 1:
            return order
        full = self.size - self.size % self.batch_size
        own, last = self.group.shard(self.batch_size), self.group.shard(self.size - full)
        batches = order[:full].reshape(-1, self.batch_size)[:, own.start : own.stop]
        return np.concatenate([batches.ravel(), order[full:][last.start : last.stop]])

    def spans(self, plan: Pass) -> Iterator[tuple[int, int, int]]:
        """Each batch's slice of `indices`, and its size over all ranks.

        Lazy, so that a pass can be cut while it runs.
        """
        own, body = len(self.group.shard(self.batch_size)), self._body_batches
        uneven = self._uneven_spans(plan) if self.counts else None
        number = asked = 0
        multiple = math.lcm(plan.skip_multiple, self.accumulation)
        while number < body:
            if plan.skip_to > number:
                number += (min(plan.skip_to, body - 1) - number) // multiple * multiple
            if (
                plan.max_updates is not None  # spares each step a call
                and plan.is_cut_at(number, self.accumulation)
                and (body - number) % plan.skip_multiple == 0
            ):
                break
            yield uneven[number] if uneven else (number * own, (number + 1) * own, self.batch_size)
            number, asked = number + 1, asked + 1
        plan.length = asked + self.batches - body
        for number in range(body, self.batches):
            count = min(self.batch_size, self.size - number * self.batch_size)
            end = number * own + len(self.group.shard(count))
            yield uneven[number] if uneven else (number * own, end, count)

    def _uneven_batches(self, plan: Pass) -> list[tuple[int, int, int]]:
        """This rank's slice of `keys` for each of `counts`, and that count, in the pass's order."""
        counts, found = self.counts or (), []
        for begin, count in zip(itertools.accumulate(counts, initial=0), counts, strict=False):
            own = self.group.shard(count)
            found.append((begin + own.start, begin + own.stop, count))
        body = self._body_batches
        shift = int(plan.start * body)
        return found[shift:body] + found[:shift] + found[body:]

    def _uneven_spans(self, plan: Pass) -> list[tuple[int, int, int]]:
        spans, position = [], 0
        for begin, end, count in self._uneven_batches(plan):
            spans.append((position, position := position + end - begin, count))
        return spans
