"""One trial, as its own process sees it: set up, warm up, time, and check that it trained."""

import math
import os
import resource
import time
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import calculate_time_spent

from trainsweep.measure.clock import Clock, Timing
from trainsweep.measure.failures import Diverged
from trainsweep.measure.jobs import Channel, Job
from trainsweep.measure.setup import compiled_graphs, loop_for, warm_up
from trainsweep.sensors.processes import ProcessTree
from trainsweep.training.loop import Loop
from trainsweep.training.preparation import captures_update

_HEARTBEAT_SECONDS = 0.1
_FINAL_LOSSES = 10
_MOST_TIMINGS = 3


class Observer:
    """All that happens in the timed loop besides training. None of it waits for the device."""

    def __init__(self, loop: Loop, channel: Channel) -> None:
        self.losses: deque[Tensor] = deque(maxlen=_FINAL_LOSSES)
        self._loop, self._channel = loop, channel
        self._next_beat = 0.0

    def __call__(self, loss: Tensor) -> None:
        self.losses.append(loss)
        now = time.perf_counter()
        if now >= self._next_beat:
            self._next_beat = now + _HEARTBEAT_SECONDS
            self._channel.progress()


def measure(
    job: Job, channel: Channel, number: int, start: float, min_time: float
) -> dict[str, Any]:
    began = time.perf_counter()
    loop = loop_for(job)
    initial = _checksums(loop.source.workload.model)
    warm_up(loop, channel, start)
    compile_seconds = calculate_time_spent()["total_wall_time"] if loop.settings.compile else None
    setup_seconds = time.perf_counter() - began - (compile_seconds or 0)

    observer = Observer(loop, channel)
    clock = Clock(loop, channel, ProcessTree(os.getpid()), observer)
    notes = []
    for _ in range(_MOST_TIMINGS):  # a new shape may set off one more compilation
        graphs, updates, skipped = compiled_graphs(), loop.updates, int(loop.learner.skipped)
        timing = clock.time(number, start, min_time)
        if compiled_graphs() == graphs:
            break
    else:
        notes.append("compile kept recompiling, and that time is part of the throughput.")

    readings = {
        **_clock_readings(timing),
        **_memory_readings(loop),
        **_applied(loop),
        "setup_seconds": setup_seconds,
        "compile_seconds": compile_seconds,
        "updates": loop.updates - updates,
        "skipped_updates": int(loop.learner.skipped) - skipped,
        "final_loss": float(torch.stack([loss.float() for loss in observer.losses]).mean()),
    }
    _require_training(loop, readings["final_loss"], initial)
    return {
        "seconds_per_sample": timing.total("seconds") / timing.total("samples"),
        "weights": timing.weights,
        "samples": timing.total("samples"),
        "readings": readings,
        "notes": [*notes, *loop.feed.notes, *_notes(loop)],
    }


def _clock_readings(timing: Timing) -> dict[str, Any]:
    seconds, cpu_seconds = timing.total("seconds"), timing.total("cpu_seconds")
    return {
        "cpu_cores": cpu_seconds / seconds,
        "cpu_seconds_per_sample": cpu_seconds / timing.total("samples"),
        "data_wait_share": min(timing.total("wait_seconds") / seconds, 1.0),
        "epoch_share": timing.epoch_share,
        "epoch_start_seconds": timing.epoch_start_seconds,
        "timed_samples": timing.marks[-1].samples - timing.marks[0].samples,
    }


def _memory_readings(loop: Loop) -> dict[str, Any]:
    cards = list(dict.fromkeys(loop.replicas))
    return {
        "peak_memory_bytes": max(map(torch.cuda.max_memory_allocated, cards), default=None),
        "peak_reserved_bytes": max(map(torch.cuda.max_memory_reserved, cards), default=None),
        "peak_host_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def _applied(loop: Loop) -> dict[str, Any]:
    """What the settings came to on this machine."""
    modules = loop.source.workload.model.modules()
    cards = len(set(loop.replicas))
    return {
        "batch_size_used": loop.source.batch_size,
        "devices_used": max(cards, 1),
        "overhead_only": loop.settings.parallel == "dp" and cards == 1,
        "batch_norm": any(
            isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in modules
        ),
        "epoch_samples": loop.source.epoch_samples,
        "threads": torch.get_num_threads(),
        "start_method": loop.feed.start_method,
        **{name: allowed if cards else None for name, allowed in loop.tf32.items()},
    }


def _notes(loop: Loop) -> list[str]:
    notes = []
    if loop.settings.parallel == "dp" and len(set(loop.replicas)) == 1:
        copies = "two replicas" if len(loop.replicas) > 1 else "no replica"
        notes.append(f"DataParallel ran {copies} on one GPU: this shows its overhead, not scaling.")
    if loop.settings.cuda_graph and not captures_update(loop.settings):
        notes.append("The update ran outside the graph: fp16 needs fused_optimizer to capture it.")
    return notes


def _require_training(loop: Loop, final_loss: float, initial: list[int]) -> None:
    model = loop.source.workload.model
    if not math.isfinite(final_loss):
        raise Diverged(f"The loss turned {'NaN' if math.isnan(final_loss) else 'infinite'}.")
    if int(loop.learner.skipped) == loop.updates:
        raise Diverged("No update: fp16 overflowed at every loss scale. Try bf16.")
    if any(weight.isnan().any() for weight in _weights(model)):
        raise Diverged("The weights turned NaN.")
    if _checksums(model) == initial:
        raise Diverged("No update: the weights never changed. Check the optimizer and its rate.")


def _weights(model: nn.Module) -> Iterator[Tensor]:
    """One at a time and on the host, where a copy costs the card nothing."""
    for weight in model.parameters():
        if weight.requires_grad and not nn.parameter.is_lazy(weight):
            yield weight.detach().cpu()


def _checksums(model: nn.Module) -> list[int]:
    return [zlib.crc32(w.reshape(-1).view(torch.uint8).numpy().data) for w in _weights(model)]
