"""Readings of a watched command over time, and what they come to."""

import contextlib
import json
import os
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainsweep.sensors.gpu import Gpu, GpuSample, read_driver
from trainsweep.sensors.processes import ProcessTree

_IN_USE_BYTES = 100 * 2**20  # a CUDA context alone takes more


@dataclass(frozen=True)
class Moment:
    """Totals since the start, and each card's state."""

    time: float
    cpu_seconds: float
    processes: int
    batches: int | None
    wait_seconds: float | None
    """The mean over the processes that load data."""
    gpus: list[GpuSample]
    gpu_processes: list[int | None]


class Log:
    def __init__(self, folder: Path) -> None:
        self.cards = read_driver().visible_cards(os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._gpus = [Gpu(card.uuid) for card in self.cards]
        self._folder = folder
        self._used: set[int] = set()
        self.moments = [
            Moment(time.monotonic(), 0, 0, None, None, [g.sample() for g in self._gpus], [])
        ]

    def read(self, tree: ProcessTree) -> None:
        loaders, samples = self.loaders(), [gpu.sample() for gpu in self._gpus]
        # A container's process ids need not match NVML's, so a card is ours if its memory rose.
        for number, (first, now) in enumerate(zip(self.moments[0].gpus, samples, strict=True)):
            unread = first.memory_bytes is None or now.memory_bytes is None
            rise = (now.memory_bytes or 0) - (first.memory_bytes or 0)
            if rise > _IN_USE_BYTES or (unread and now.utilization):
                self._used.add(number)
        cpu_seconds = max(tree.cpu_seconds(), self.moments[-1].cpu_seconds)
        self.moments.append(
            Moment(
                time.monotonic(),
                cpu_seconds,
                tree.size,
                sum(loader["batches"] for loader in loaders) if loaders else None,
                _mean_wait(loaders),
                samples,
                [None if found is None else len(found) for found in map(Gpu.processes, self._gpus)],
            )
        )

    def loaders(self) -> list[dict[str, Any]]:
        found = []
        for file in sorted(self._folder.glob("*.json")):
            with contextlib.suppress(OSError, ValueError):
                found += [loader | {"pid": file.stem} for loader in json.loads(file.read_text())]
        return [loader for loader in found if loader["batches"]]

    def between(self, first: int, last: int) -> dict[str, Any]:
        """The readings from one moment to a later one."""
        start, end, inside = (
            self.moments[first],
            self.moments[last],
            self.moments[first + 1 : last + 1],
        )
        seconds, cards = end.time - start.time, sorted(self._used) or range(len(self._gpus))

        def of_cards(name: str) -> list[float]:
            values = (getattr(moment.gpus[card], name) for moment in inside for card in cards)
            return [value for value in values if value is not None]

        power = _mean(of_cards("power_watts"))
        waited = None if end.wait_seconds is None else end.wait_seconds - (start.wait_seconds or 0)
        return {
            "seconds": end.time - self.moments[0].time,
            "gpu_utilization": _mean(of_cards("utilization")),
            "gpu_memory_bytes": max(of_cards("memory_bytes"), default=None),
            "gpu_temperature_celsius": max(of_cards("temperature_celsius"), default=None),
            "gpu_power_watts": None if power is None else power * len(cards),
            "gpu_processes": max(
                (n for c in cards if (n := end.gpu_processes[c]) is not None), default=None
            ),
            "cpu_cores": (end.cpu_seconds - start.cpu_seconds) / seconds,
            "processes": end.processes,
            "batches_per_second": None
            if end.batches is None
            else (end.batches - (start.batches or 0)) / seconds,
            "data_wait_share": None if waited is None else min(max(waited / seconds, 0), 1),
        }

    def summary(self) -> dict[str, Any]:
        """From the first batch to the last or, without a loader, while the GPU worked."""
        loaders, moments = self.loaders(), self.moments
        busy = [m.time for m in moments if any(m.gpus[card].utilization for card in self._used)]
        edges = [loader[edge] for loader in loaders for edge in ("first", "last")] or busy
        began, ended = min(edges, default=moments[0].time), max(edges, default=moments[-1].time)
        inside = [number for number, moment in enumerate(moments) if began <= moment.time <= ended]
        readings = self.between(inside[0], inside[-1]) if len(inside) > 1 else {}
        span, waited = max(ended - began, 1e-9), _mean_wait(loaders)
        return {
            "training_seconds": span,
            "used_gpu": bool(self._used),
            "gpus": [self.cards[card].name for card in sorted(self._used)],
            **{key: readings.get(key) if self._used else None for key in _GPU_READINGS},
            "cpu_cores": readings.get("cpu_cores"),
            "data_wait_share": None if waited is None else min(waited / span, 1),
            "loaders": _merged(loaders, span),
        }


_GPU_READINGS = (
    "gpu_utilization",
    "gpu_memory_bytes",
    "gpu_temperature_celsius",
    "gpu_power_watts",
)


def _merged(loaders: list[dict[str, Any]], span: float) -> list[dict[str, Any]]:
    """The same loader in several processes is one, the most waited for first."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for loader in loaders:
        groups.setdefault(f"{loader['place']} {loader['settings']}", []).append(loader)
    merged = [
        {
            "place": group[0]["place"],
            "settings": group[0]["settings"],
            "batches": (batches := sum(loader["batches"] for loader in group)),
            "batches_per_second": batches
            / max(*(each["last"] - each["first"] for each in group), 1e-9),
            "wait_seconds": (waited := statistics.fmean(each["wait_seconds"] for each in group)),
            "wait_share": min(waited / span, 1),
        }
        for group in groups.values()
    ]
    return sorted(merged, key=lambda loader: -loader["wait_seconds"])


def _mean_wait(loaders: list[dict[str, Any]]) -> float | None:
    processes = {loader["pid"] for loader in loaders}
    return sum(loader["wait_seconds"] for loader in loaders) / len(processes) if processes else None


def _mean(values: Iterable[float]) -> float | None:
    known = list(values)
    return statistics.fmean(known) if known else None
