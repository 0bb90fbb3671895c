"""Real epochs with validation: what `train` prints, and what time to a target is read from."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainsweep.errors import Diverged
from trainsweep.process.jobs import Channel, Job
from trainsweep.process.tasks import Learn, Learned
from trainsweep.training.loop import Loop
from trainsweep.training.order import Pass
from trainsweep.trial.setup import loop_for

_FOLDED_LOSSES = 512


@dataclass(frozen=True)
class Epoch:
    number: int
    """From 1."""
    loss: float
    samples: int
    began: float
    ended: float
    """On the monotonic clock, before validation."""
    score: float | None = None

    @property
    def samples_per_second(self) -> float:
        return self.samples / (self.ended - self.began)


def run_epochs(
    loop: Loop,
    count: int | None,
    on_batch: Callable[[], None],
    *,
    updates: int | None = None,
    step: Callable[[Any], Tensor] | None = None,
    before_validation: Callable[[], None] = lambda: None,
) -> Iterator[Epoch]:
    """Train and validate until `count` epochs or `updates` are done. `step` wraps the loop's."""
    for number in itertools.islice(itertools.count(1), count):
        epoch = _train(loop, number, on_batch, updates, step or loop.step)
        if not math.isfinite(epoch.loss):
            kind = "NaN" if math.isnan(epoch.loss) else "infinite"
            raise Diverged(f"The loss turned {kind} in epoch {number}.")
        before_validation()
        yield replace(epoch, score=loop.validate(on_batch)) if loop.source.workload.score else epoch
        if loop.updates == updates:
            return


def _train(
    loop: Loop,
    number: int,
    on_batch: Callable[[], None],
    updates: int | None,
    step: Callable[[Any], Tensor],
) -> Epoch:
    loop.pacer.wait()
    began, first = time.monotonic(), loop.samples
    losses: list[Tensor] = []  # each weighted by its batch's share of a full one
    for batch in loop.batches(Pass(number - 1)):
        before = loop.samples
        loss = step(batch)
        share = (loop.samples - before) / loop.source.batch_size
        losses.append(loss if share == 1 else loss * share)
        if len(losses) == _FOLDED_LOSSES:
            losses = [torch.stack(losses).sum(dtype=torch.float32)]
        on_batch()
        if loop.updates == updates:
            break
    loop.pacer.wait()
    ended, samples = time.monotonic(), loop.samples - first
    total = loop.group.mean(float(torch.stack(losses).sum(dtype=torch.float32)))
    return Epoch(number, total * loop.source.batch_size / samples, samples, began, ended)


def learn(job: Job, task: Learn, channel: Channel) -> Learned:
    began = time.monotonic()
    loop = loop_for(job)
    sign = 1 if loop.source.workload.higher_is_better else -1
    slow = loop.settings.compile or loop.settings.cudnn_benchmark
    scores: list[float] = []
    reached = False
    channel.progress(setup=slow)
    for epoch in run_epochs(loop, task.max_epochs, lambda: channel.beat(setup=slow and not scores)):
        assert epoch.score is not None
        scores.append(epoch.score)
        if reached := sign * epoch.score >= sign * task.target:
            break
    return Learned(loop.samples, scores, time.monotonic() - began if reached else None)
