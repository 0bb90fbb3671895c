"""The changes worth trying next, most promising first, given what holds the training back."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Changes = dict[str, Any]

FLAGS = (
    "batch_size",
    "num_workers",
    "prefetch_factor",
    "pin_memory",
    "persistent_workers",
    "amp",
    "tf32",
    "channels_last",
    "cudnn_benchmark",
    "fused_optimizer",
    "compile",
)
"""The settings that a line or two can switch on in one's own script. The rest needs `Trainer`."""
_MOST_WORKERS = 32
_GRAPH: Changes = {"cuda_graph": True, "sleep_on_sync": True}


@dataclass(frozen=True, kw_only=True)
class Situation:
    settings: Mapping[str, Any]
    readings: Mapping[str, Any]
    bottleneck: str | None
    headroom: float
    """How many times faster the same settings would be if data cost nothing."""
    on_gpu: bool
    has_bf16: bool
    has_raw_data: bool
    has_convolutions: bool
    can_spread: bool
    """There are more GPUs, and no BatchNorm whose statistics they would split."""
    cores: int
    too_much_cpu: bool
    allow: frozenset[str]


def moves(at: Situation) -> Iterator[list[Changes]]:
    """Yield the moves to try. A move is a change, followed by fallbacks in case it cannot run.

    Changes that pay only together come together: behind a loader, a CUDA graph gains nothing.
    """
    if at.too_much_cpu and at.settings["num_workers"]:
        yield [{"num_workers": at.settings["num_workers"] // 2}]
    if at.on_gpu and at.bottleneck != "device" and not at.settings["cuda_graph"]:
        yield [place | _GRAPH | {"fused_optimizer": True} for place in _on_device(at)]
    groups = {"input": _input, "host": _host, "device": _device}
    first = groups.pop(at.bottleneck or "input")
    for group in (first, *groups.values()):
        yield from group(at)


def loader_changes(at: Situation) -> Changes:
    loader: Changes = {"persistent_workers": True} | ({"pin_memory": True} if at.on_gpu else {})
    workers = at.settings["num_workers"]
    if (at.readings.get("data_wait_share") or 0) <= 0.1:
        return loader
    # A starved worker looks asleep, so what other processes took counts as its load.
    others = at.readings.get("other_cpu_cores") if at.readings.get("disturbed") else 0
    load = (at.readings.get("cpu_cores") or 1) + (others or 0)
    wanted = math.ceil(max(workers, 1) * min(at.headroom, at.cores / load, 8))
    # Workers that mostly sleep, on a disk or a network, may well outnumber the cores.
    asleep = load < min(0.3 * max(workers, 1), 0.4 * at.cores)
    most = max(_MOST_WORKERS if asleep else 2, at.cores, workers)
    return loader | {"num_workers": min(max(wanted, workers + 1, 2), most)}


def _on_device(at: Situation) -> list[Changes]:
    """Without raw data the second is skipped, and its reason says what would unlock it."""
    both, data = {"data_on": "device", "transform_on": "device"}, {"data_on": "device"}
    return [both, data] if at.has_raw_data else [data, both]


def _input(at: Situation) -> Iterator[list[Changes]]:
    settings, waiting = at.settings, at.readings.get("data_wait_share") or 0
    if settings["data_on"] == "device" or (not at.on_gpu and waiting < 0.03):
        return
    yield _on_device(at)
    yield [loader_changes(at)]
    if at.has_raw_data:
        workers = min(settings["num_workers"], 2)
        yield [loader_changes(at) | {"transform_on": "device", "num_workers": workers}]


def _host(at: Situation) -> Iterator[list[Changes]]:
    fused: Changes = {"fused_optimizer": True}
    if at.on_gpu:
        yield [_GRAPH | fused, _GRAPH, {"sleep_on_sync": True}]
    yield [fused]
    if at.on_gpu and at.cores > 1 and at.can_spread and at.bottleneck == "device":
        yield [{"parallel": "ddp", "cuda_graph": False}]


def _device(at: Situation) -> Iterator[list[Changes]]:
    search: Changes = {"cudnn_benchmark": True} if at.on_gpu and at.has_convolutions else {}
    layout = {"channels_last": True} | search if at.has_convolutions else {}
    if "precision" in at.allow and at.settings["amp"] == "off":
        amp = {"amp": "bf16" if at.has_bf16 or not at.on_gpu else "fp16"}
        yield [amp | layout, amp | search]
        if at.on_gpu:
            yield [{"tf32": True}]
    yield [layout]
    yield [search]


def larger_batch(settings: Mapping[str, Any], samples: int | None) -> Changes:
    """A batch four times as large, or no change if an epoch would have under eight updates."""
    size = settings["batch_size"]
    if not isinstance(size, int) or 32 * size * settings["accumulation_steps"] > (samples or 2**21):
        return {}
    return {"batch_size": 4 * size}
