"""All GPUs multiplying matrices at once, long enough to warm up, and what NVML says meanwhile."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import torch

from trainsweep.sensors.gpu import Gpu
from trainsweep.trial.matmul import Product, side_for, usable_precisions

_ROUNDS = 40


def gpus_under_load(devices: Sequence[torch.device], seconds: float) -> list[dict[str, Any]]:
    if not devices:
        return []
    precision, side = usable_precisions(devices[0])[-1], side_for(devices[0], "fp16")
    products = [Product.of(device, precision, side, side, side) for device in devices]
    counts = [product.times_in(seconds / _ROUNDS) for product in products]
    facts = [torch.cuda.get_device_properties(device) for device in devices]
    rates, samples, links = [], [], []
    with contextlib.ExitStack() as stack:
        sensors = [stack.enter_context(contextlib.closing(Gpu(str(own.uuid)))) for own in facts]
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            waits = [product.start(count) for product, count in zip(products, counts, strict=True)]
            time.sleep(seconds / _ROUNDS / 2)  # an idle GPU narrows its link, and is not throttled
            samples.append([sensor.sample() for sensor in sensors])
            links = [sensor.link_and_power_limit() for sensor in sensors]
            rates.append([wait() for wait in waits])
    return [
        {
            "name": own.name,
            "precision": precision,
            "flops_per_second": [each[number] for each in rates],
            "temperature_celsius": [each[number].temperature_celsius for each in samples],
            "power_watts": [each[number].power_watts for each in samples],
            "throttling": [
                list(reasons)
                for each in samples
                if (reasons := each[number].throttling) is not None
            ],
            **links[number],
        }
        for number, own in enumerate(facts)
    ]
