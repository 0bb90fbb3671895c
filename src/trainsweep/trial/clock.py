"""The clock: what whole epochs deliver, with their start and their last batch.

An epoch of up to 5 s is simply run. A longer one is sampled: the workers start, the loop settles,
a few steady windows are timed, and the pass skips to the epoch's real end. The windows then also
stand in for the updates that were left out.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainsweep.process.jobs import Channel
from trainsweep.runtime.datasets import is_stream
from trainsweep.sensors.poller import largest
from trainsweep.sensors.processes import ProcessTree
from trainsweep.training.loop import Loop
from trainsweep.training.order import Pass

LONGEST_WHOLE_EPOCH_SECONDS = 5.0
_LONGEST_WHOLE_STREAM_SECONDS = 20.0  # a stream cannot be sampled beyond its start
_WINDOW_DEPTHS = 2  # the least length of all windows together, in prefetch queues
WINDOWS = 4
CLOSER_LOOK = 4  # times as many windows, and as much time, where the first ones disagree
_UNLIKE_WINDOWS = 1.5  # the slowest against the fastest
TREND = 1.2  # the last against the first


def disagree(paces: Sequence[float]) -> bool:
    """Whether windows differ by too much to stand for their epoch."""
    if len(paces) < 2:
        return False
    steady_trend = len(paces) > 2 and list(paces) in (sorted(paces), sorted(paces, reverse=True))
    return max(paces) > (TREND if steady_trend else _UNLIKE_WINDOWS) * min(paces)


@dataclass(frozen=True)
class Mark:
    """The running totals at one moment."""

    seconds: float
    cpu_seconds: float
    wait_seconds: float
    samples: int
    event: torch.cuda.Event | None
    """When the GPU got here, which is later than the host did."""


@dataclass(frozen=True)
class Timing:
    marks: list[Mark]
    weights: list[float]
    """For each segment between two marks, how many times it counts."""
    epoch_share: float | None = 1.0
    """The share of an epoch that was really run. None where the epoch's length is unknown."""
    epoch_start_seconds: float | None = None
    """What an epoch costs beyond its steady rate. Known only where it was sampled."""
    paces: tuple[float, ...] = ()
    """Seconds for a sample in each window, in the epoch's order. Empty if it was run whole."""
    spread_out: bool = False
    """Whether the windows lie all along the epoch, and not one after the other."""
    extended: bool = False
    """Whether more windows were timed, since the first ones disagreed."""

    def without_events(self) -> "Timing":
        """A copy that can be sent to another rank, with the GPU's times in place of the host's."""
        marks = [replace(m, seconds=_seconds(self.marks[0], m), event=None) for m in self.marks]
        return replace(self, marks=marks)

    def total(self, name: str) -> float:
        segments = zip(self.weights, itertools.pairwise(self.marks), strict=True)
        if name == "seconds":
            return sum(weight * _seconds(a, b) for weight, (a, b) in segments)
        return sum(w * float(getattr(b, name) - getattr(a, name)) for w, (a, b) in segments)

    @property
    def clocked_seconds(self) -> float:
        """How long the segments that count really took."""
        return replace(self, weights=[float(w > 0) for w in self.weights]).total("seconds")

    @property
    def seconds_per_sample(self) -> float:
        return self.total("seconds") / self.total("samples")


class Clock:
    def __init__(
        self,
        loop: Loop,
        channel: Channel,
        tree: ProcessTree,
        observe: Callable[[Tensor], None],
        far_slower: float = math.inf,
    ) -> None:
        """`observe` gets each loss. At `far_slower` seconds for a sample, one window is enough."""
        self._loop, self._channel, self._tree, self._observe = loop, channel, tree, observe
        self._far_slower = far_slower
        # Workers deliver in bursts of one batch each, so a window spans whole bursts.
        self._stride = math.lcm(loop.settings.accumulation_steps, max(loop.settings.num_workers, 1))
        self._settling = self._whole_strides(loop.feed.depth)
        samples = loop.source.epoch_samples if is_stream(loop.source.dataset) else None
        self._stream_batches = math.ceil(samples / loop.source.batch_size) if samples else math.inf
        self.tree_memory_bytes: float | None = None
        """With the workers, read at a pass's end when they hold the most, and off the clock."""

    def time(self, epoch: int, start: float, min_time: float, windows: int, repeat: bool) -> Timing:
        """Time an epoch: by about that many `windows` if it is long, and otherwise whole.

        With `repeat`, whole epochs follow until `min_time` is over.
        """
        loop = self._loop
        self._marks: list[Mark] = []
        self._weights: list[float] = []
        self._extended = False
        self._begin(Pass(epoch, start, skip_multiple=self._stride))
        self._wait_for_all()
        first = self._mark()
        self._train(self._settling)
        self._mark()
        sampled = self._sample(min_time, windows) if windows else []
        self._train(None)
        while repeat and not sampled and self._since(first.seconds) < min_time:
            self._begin(Pass(self._plan.epoch + 1, start))
            self._train(None)
        self._wait_for_all()
        if (last := self._mark()).event is not None:
            last.event.synchronize()
        timing = Timing(self._marks, self._weights[1:], extended=self._extended)
        return self._weighted(timing, sampled, loop.source.epoch_samples) if sampled else timing

    def _sample(self, min_time: float, windows: int) -> list[int]:
        """Time windows and cut the pass, if the epoch is long. Returns their segments' numbers."""
        source, first, settled = self._loop.source, self._marks[0], self._marks[-1]
        stream, epoch_samples = is_stream(source.dataset), source.epoch_samples
        limit = _LONGEST_WHOLE_STREAM_SECONDS if stream else LONGEST_WHOLE_EPOCH_SECONDS
        while pace := self._train_for(min_time / windows):
            left = (epoch_samples or math.inf) - (self._loop.samples - first.samples)
            if left > 0 and self._since(first.seconds) + left * pace > limit:
                break
        else:
            return []
        self._mark()
        if pace < self._far_slower and not stream and not source.is_shuffled:
            if not (segments := self._sample_places(min_time, 2 * windows, pace)):
                return []
        else:  # any part of a shuffled epoch holds samples like any other
            paces = [pace, *self._windows_until(settled.seconds, min_time, min_time / windows)]
            is_long = left * pace > 2 * CLOSER_LOOK * min_time
            if is_long and windows <= WINDOWS and pace < self._far_slower and disagree(paces):
                self._extended = True
                paces += self._windows_until(
                    settled.seconds, CLOSER_LOOK * min_time, min_time / windows
                )
            segments = list(range(1, len(paces) + 1))
        if stream:  # whose workers are gone before its end is known
            self._read_memory()
        self._plan.cut()
        return segments

    def _windows_until(self, began: float, seconds: float, each: float) -> list[float]:
        """Time windows one after the other, until that long after `began`. Returns their paces."""
        least, paces = self._settling + _WINDOW_DEPTHS * self._loop.feed.depth, []
        while (self._since(began) < seconds or self._batches < least) and (
            pace := self._train_for(each)
        ):
            self._mark()
            paces.append(pace)
        return paces

    def _sample_places(self, min_time: float, count: int, pace: float) -> list[int]:
        """Time a window in the middle of each of `count` equal parts of the epoch's rest.

        Returns no segment where the windows would make up most of it.
        """
        source, depth, segments = self._loop.source, self._loop.feed.depth, []
        here = self._batches + depth
        part = ((source.epoch_samples or 0) // source.batch_size - here) / count
        length = self._whole_strides(min_time / count / pace / source.batch_size)
        if part < 1.5 * (length + depth):
            return []
        for number in range(count):
            self._plan.skip_to = here + int((number + 0.5) * part - length / 2)
            if depth and self._train(self._settling):  # those that the workers already had
                self._mark()
            if not self._train(length):
                break
            self._mark()
            segments.append(len(self._marks) - 2)
        return segments

    def _weighted(self, timing: Timing, segments: list[int], epoch_samples: int | None) -> Timing:
        """The timing, with each window weighted to stand for its share of what was left out."""
        marks, weights = timing.marks, timing.weights
        sizes = [marks[n + 1].samples - marks[n].samples for n in segments]
        times = [_seconds(marks[n], marks[n + 1]) for n in segments]
        paces = tuple(seconds / size for seconds, size in zip(times, sizes, strict=True))
        if epoch_samples is None:
            steady = [float(number in segments) for number in range(len(weights))]
            return replace(timing, weights=steady, epoch_share=None, paces=paces)
        ran = marks[-1].samples - marks[0].samples
        left_out = max(epoch_samples - ran, 0)
        start_seconds = timing.total("seconds") - ran * sum(times) / sum(sizes)
        spread_out = segments[0] > 1
        for number, size in zip(segments, sizes, strict=True):
            weights[number] += left_out / (len(sizes) * size if spread_out else sum(sizes))
        share = ran / (ran + left_out)
        return Timing(marks, weights, share, start_seconds, paces, spread_out, timing.extended)

    def _begin(self, plan: Pass) -> None:
        self._plan, self._batches = plan, 0
        self._arrivals: Iterator[Any] = self._loop.batches(plan)

    def _train(self, count: int | None) -> bool:
        """Train on that many batches, or to the pass's end. False if the pass ended first."""
        step, observe, plan = self._loop.step, self._observe, self._plan
        goal = None if count is None else self._batches + count
        for batch in itertools.islice(self._arrivals, count):
            observe(step(batch, keep_loss=False))
            self._batches += 1
            if self._batches == (plan.length or self._stream_batches):
                self._read_memory()
        return self._batches == goal and self._batches < (plan.length or self._stream_batches)

    def _train_for(self, seconds: float) -> float | None:
        """Train that long. Returns the seconds for a sample, or None if the pass ended first."""
        began, samples, batches = time.perf_counter(), self._loop.samples, self._batches
        count = self._stride
        while self._train(count):
            if (elapsed := self._since(began)) >= seconds:
                return elapsed / (self._loop.samples - samples)
            # Ranks must agree on the time, which costs some, so it is looked at rarely.
            done = self._batches - batches
            count = self._whole_strides(done * min(seconds / max(elapsed, 1e-9) - 1, 2))
        return None

    def _read_memory(self) -> None:
        if self._loop.feed.depth and 0 not in self._weights:
            self._loop.pacer.wait()
            self._mark()
            self.tree_memory_bytes = largest([self._tree.memory_bytes(), self.tree_memory_bytes])
            self._mark(weight=0.0)

    def _whole_strides(self, batches: float) -> int:
        return max(math.ceil(batches / self._stride), 1) * self._stride

    def _wait_for_all(self) -> None:
        self._loop.pacer.wait()
        self._loop.group.gather(None)

    def _since(self, moment: float) -> float:
        """The seconds since then, by the first rank's clock so that all ranks decide alike."""
        return self._loop.group.gather(time.perf_counter() - moment)[0]

    def _mark(self, weight: float = 1.0) -> Mark:
        """End a segment that counts `weight` times."""
        loop, event = self._loop, None
        if loop.source.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        now = time.perf_counter()
        if self._channel.leads:
            self._channel.send("mark", number=len(self._marks))
        mark = Mark(now, self._tree.cpu_seconds(), loop.feed.wait_seconds, loop.samples, event)
        self._marks.append(mark)
        self._weights.append(weight)
        return mark


def _seconds(start: Mark, end: Mark) -> float:
    if start.event is None or end.event is None:
        return end.seconds - start.seconds
    return float(start.event.elapsed_time(end.event)) / 1000
