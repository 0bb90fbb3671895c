"""Counting the arithmetic in a workload."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from trainsweep.errors import InputError
from trainsweep.runtime.batches import to_device
from trainsweep.runtime.counts import Counts
from trainsweep.training.objective import Objective
from trainsweep.training.reading import read_example
from trainsweep.training.workload import Workload


@dataclass(frozen=True)
class Flops:
    """FLOPs for a sample, in matrix products, convolutions and attention. A multiply-add is two."""

    forward: float
    backward: float


def example_batch(workload: Workload, count: int, device: torch.device) -> tuple[int, Any]:
    """Up to `count` samples, and how many that is."""
    count, samples = read_example(workload, workload.dataset, count)
    if not count:
        raise InputError("dataset is empty. It needs a sample or more.")
    return count, to_device((workload.collate or default_collate)(samples), device)


def count_flops(objective: Objective, batch: Any, samples: int) -> Flops | None:
    """Count one forward and backward pass, which changes gradients and buffers."""
    with Counts(on_gpu=False) as counts:
        loss = objective(batch)
        forward = counts.flops
        loss.backward()
    if forward is None or counts.flops is None:
        return None
    return Flops(forward / samples, (counts.flops - forward) / samples)
