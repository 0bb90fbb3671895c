"""Which samples make up each batch. It depends on the seed and the epoch, and on no setting."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from trainsweep.training.group import Group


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

    @property
    def samples(self) -> int:
        """The number of samples in one whole epoch."""
        return self.size - self.size % self.batch_size if self.drop_last else self.size

    @property
    def _body(self) -> int:
        """The samples that fill whole updates. The rest are the epoch's tail."""
        return self.size - self.size % (self.batch_size * self.accumulation)

    def indices(self, plan: Pass) -> NDArray[np.int64]:
        """This rank's samples, batch after batch."""
        if self.shuffle:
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
        own, body = len(self.group.shard(self.batch_size)), self._body // self.batch_size
        number = count = 0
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
            yield number * own, (number + 1) * own, self.batch_size
            number, count = number + 1, count + 1
        plan.length = count + math.ceil((self.samples - self._body) / self.batch_size)
        for number, begin in enumerate(
            range(self._body, self.samples, self.batch_size), start=body
        ):
            count = min(self.batch_size, self.size - begin)
            yield number * own, number * own + len(self.group.shard(count)), count
