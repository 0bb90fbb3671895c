"""The most that this machine does of each kind of work, as measured and not from a data sheet."""

import io
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.cuda.nccl
from PIL import Image
from torchvision import transforms

from trainsweep.process.jobs import Channel, Job
from trainsweep.process.tasks import MeasuredLimits, MeasureLimits
from trainsweep.sensors.machine import usable_cores
from trainsweep.trial.matmul import best_rate, seconds_for, usable_precisions
from trainsweep.trial.setup import device_for
from trainsweep.trial.under_load import gpus_under_load

_BYTES = 256 * 2**20  # more than any cache holds
_LAUNCHES, _LOOPS = 500, 200_000
_CPU = torch.device("cpu")


def measure(job: Job, task: MeasureLimits, channel: Channel) -> MeasuredLimits:
    device = device_for(job)
    precisions = [
        own for own in usable_precisions(device) if task.is_whole or own in task.precisions
    ]
    channel.progress(setup=True)
    seconds = 1.5 if task.is_whole else 0.3
    found: dict[str, Any] = {
        "matmul_flops_per_second": {own: best_rate(device, own, seconds) for own in precisions}
    }
    if task.is_whole:
        is_gpu = device.type == "cuda"
        gpus = [torch.device("cuda", n) for n in range(torch.cuda.device_count() * is_gpu)]
        found |= {
            "memory_bytes_per_second": 2 * _copy_rate(device, device),
            "host_to_device_bytes_per_second": _copy_rate(_CPU, device) if is_gpu else None,
            "launch_seconds": _launch_seconds(device),
            "core_loops_per_second": _LOOPS
            / _least(lambda: sum(n * n for n in range(_LOOPS)), _CPU),
            "core_images_per_second": _images_per_second(),
            "cores": usable_cores(),
            "all_reduce_bytes_per_second": _all_reduce_rate(gpus) if len(gpus) > 1 else None,
            "gpus": gpus_under_load(gpus, task.load_seconds),
        }
    return MeasuredLimits(found)


def _least(work: Callable[[], Any], device: torch.device, seconds: float = 0.4) -> float:
    """The shortest of several runs, since noise only ever adds."""
    end, found = time.monotonic() + seconds, list[float]()
    while len(found) < 4 or time.monotonic() < end:
        found.append(seconds_for(work, device))
    return min(found)


def _copy_rate(source: torch.device, target: torch.device) -> float:
    given = torch.ones(_BYTES // 4, device=source, pin_memory=source != target)
    taken = torch.empty_like(given, device=target)
    return _BYTES / _least(lambda: taken.copy_(given, non_blocking=True), target)


def _launch_seconds(device: torch.device) -> float:
    """For one operator that has next to no work, called from Python."""
    one = torch.zeros(1, device=device)
    return _least(lambda: [one.add_(1) for _ in range(_LAUNCHES)], device) / _LAUNCHES


def _images_per_second() -> float:
    """A JPEG file of ImageNet's size, decoded and resized by one core."""
    noise = np.random.default_rng(0).integers(0, 256, (94, 125, 3), np.uint8)
    Image.fromarray(noise).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
    resize = transforms.Resize((224, 224))
    return 1 / _least(lambda: np.asarray(resize(Image.open(file)), np.float32) / 255, _CPU)


def _all_reduce_rate(gpus: list[torch.device]) -> float | None:
    """The bytes that each GPU has summed with all the others'. None if that fails."""
    parts = [torch.zeros(_BYTES // 16, device=gpu) for gpu in gpus]

    def reduce() -> None:
        if torch.cuda.nccl.is_available(parts):
            torch.cuda.nccl.all_reduce(parts)
        else:
            for part in parts[1:]:
                parts[0].add_(part.to(gpus[0]))
            for part in parts[1:]:
                part.copy_(parts[0])
        for gpu in gpus:
            torch.cuda.synchronize(gpu)

    try:
        return _BYTES / 4 / _least(reduce, _CPU)
    except RuntimeError:
        return None
