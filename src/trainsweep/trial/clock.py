"""The clock: what whole epochs deliver, with their start and their last batch.

An epoch of up to 5 s is simply run. A longer one is run with its middle left out: the workers
start, the loop settles, a steady window is timed, and the pass skips to the epoch's real end.
The window then also stands in for the updates that were left out.
"""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trainsweep.process.jobs import Channel
from trainsweep.sensors.processes import ProcessTree
from trainsweep.training.loop import Loop
from trainsweep.training.order import Pass

LONGEST_WHOLE_EPOCH_SECONDS = 5.0
_WINDOW_DEPTHS = 2  # the window's least length, in prefetch queues


@dataclass(frozen=True)
class Mark:
    """The running totals at one moment."""

    seconds: float
    cpu_seconds: float
    wait_seconds: float
    samples: int
    event: torch.cuda.Event | None
    """When the card got here, which is later than the host did."""


@dataclass(frozen=True)
class Timing:
    marks: list[Mark]
    weights: list[float]
    """For each segment between two marks, how many times it counts."""
    epoch_share: float | None
    """The share of an epoch that was really run. None where the epoch's length is unknown."""
    epoch_start_seconds: float | None = None
    """What an epoch costs beyond its steady rate. Known only where a window was timed."""

    def total(self, name: str) -> float:
        segments = zip(self.weights, itertools.pairwise(self.marks), strict=True)
        if name == "seconds":
            return sum(weight * _seconds(a, b) for weight, (a, b) in segments)
        return sum(
            weight * float(getattr(b, name) - getattr(a, name)) for weight, (a, b) in segments
        )


class Clock:
    def __init__(
        self, loop: Loop, channel: Channel, tree: ProcessTree, observe: Callable[[Tensor], None]
    ) -> None:
        self._loop, self._channel, self._tree, self._observe = loop, channel, tree, observe
        self._marks: list[Mark] = []
        accumulation = loop.settings.accumulation_steps
        # Workers deliver in bursts of one batch each, so a window spans whole bursts.
        self._stride = math.lcm(accumulation, max(loop.settings.num_workers, 1))
        self._settling = math.ceil(max(loop.feed.depth, 1) / self._stride) * self._stride
        self._least_window = max(_WINDOW_DEPTHS * loop.feed.depth, self._stride)

    def time(self, epoch: int, start: float, min_time: float) -> Timing:
        """Time an epoch. It waits for the device only before the first mark and the last."""
        loop, plan = self._loop, Pass(epoch, start, skip_multiple=self._stride)
        loop.pacer.wait()
        loop.group.gather(None)  # all ranks start together
        self._marks, self._next_check = [], self._least_window
        first = self._mark()
        for number, batch in enumerate(loop.batches(plan), start=1):
            self._observe(loop.step(batch, keep_loss=False))
            if number == self._settling:
                self._mark()
            elif len(self._marks) == 2 and self._should_cut(number - self._settling, min_time):
                self._mark()
                plan.cut()
        while len(self._marks) < 3 and self._since(first)[0] < min_time:
            epoch += 1
            for batch in loop.batches(Pass(epoch, start)):
                self._observe(loop.step(batch, keep_loss=False))
        loop.pacer.wait()
        loop.group.gather(None)  # and the slowest ends it
        last = self._mark()
        if last.event is not None:
            last.event.synchronize()
        return self._timing()

    def _should_cut(self, window_batches: int, min_time: float) -> bool:
        if window_batches < self._next_check or window_batches % self._stride:
            return False
        first, settled = self._marks
        (elapsed, window), samples = self._since(first, settled), self._loop.samples
        if self._loop.group.size > 1:  # agreeing costs time, so ranks do it rarely
            self._next_check = int(window_batches * min(max(min_time / window, 1.1), 4))
        if window < min_time:
            return False
        epoch_samples = self._loop.source.epoch_samples
        if epoch_samples is None:
            return True
        left = epoch_samples - (samples - first.samples)
        pace = window / (samples - settled.samples)
        return left > 0 and elapsed + left * pace > LONGEST_WHOLE_EPOCH_SECONDS

    def _since(self, *marks: Mark) -> list[float]:
        """The seconds since each mark, by the first rank's clock so that all ranks decide alike."""
        now = time.perf_counter()
        return self._loop.group.gather([now - mark.seconds for mark in marks])[0]

    def _mark(self) -> Mark:
        loop, event = self._loop, None
        if loop.source.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        now = time.perf_counter()
        if self._channel.leads:
            self._channel.send("mark", number=len(self._marks))
        mark = Mark(now, self._tree.cpu_seconds(), loop.feed.wait_seconds, loop.samples, event)
        self._marks.append(mark)
        return mark

    def _timing(self) -> Timing:
        marks, epoch_samples = self._marks, self._loop.source.epoch_samples
        if len(marks) < 4:
            return Timing(marks, [1.0] * (len(marks) - 1), epoch_share=1.0)
        if epoch_samples is None:
            return Timing(marks, [0.0, 1.0, 0.0], epoch_share=None)
        first, settled, cut, last = marks
        ran, window = last.samples - first.samples, cut.samples - settled.samples
        left_out = max(epoch_samples - ran, 0)
        return Timing(
            marks,
            [1.0, 1 + left_out / window, 1.0],
            epoch_share=ran / (ran + left_out),
            epoch_start_seconds=_seconds(first, last) - ran / window * _seconds(settled, cut),
        )


def _seconds(start: Mark, end: Mark) -> float:
    if start.event is None or end.event is None:
        return end.seconds - start.seconds
    return float(start.event.elapsed_time(end.event)) / 1000
