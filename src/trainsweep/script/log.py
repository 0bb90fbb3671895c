"""Readings of a watched command over time, and their summary."""

import os

from trainsweep.result.readings import Readings
from trainsweep.script.reports import Reports, mean_wait, merged
from trainsweep.sensors import disturbance
from trainsweep.sensors.gpu import read_driver
from trainsweep.sensors.poller import Poller, largest, mean_of_known
from trainsweep.sensors.processes import ProcessTree

_IN_USE_BYTES = 100 * 2**20  # a CUDA context alone takes more


class Log:
    def __init__(self, reports: Reports) -> None:
        self._driver = read_driver()
        self.gpus = self._driver.visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._poller = Poller([gpu.uuid for gpu in self.gpus])
        self._poller.poll()
        self._meter = disturbance.HostMeter()
        self._loads = [self._meter.read()]
        self.polls, self._reports = self._poller.polls, reports
        self._used: set[int] = set()
        self._totals: list[tuple[float | None, ...]] = [(None, None, None)]
        """At each poll: the steps, the batches, and the mean wait of the processes that load."""

    def read(self, tree: ProcessTree) -> None:
        self._reports.read()
        loaders, samples = self._reports.loaders, self._poller.poll(tree).gpus
        self._loads.append(self._meter.read())
        # A container's process ids need not match NVML's, so a GPU is ours if its memory rose.
        for number, (first, now) in enumerate(zip(self.polls[0].gpus, samples, strict=True)):
            unread = first.memory_bytes is None or now.memory_bytes is None
            rise = (now.memory_bytes or 0) - (first.memory_bytes or 0)
            if rise > _IN_USE_BYTES or (unread and now.utilization):
                self._used.add(number)
        batches = sum(loader["batches"] for loader in loaders) if loaders else None
        self._totals.append((self._reports.steps()["steps"], batches, mean_wait(loaders)))

    def between(self, first: int, last: int) -> Readings:
        """The readings from one poll to a later one."""
        start, end, inside = self.polls[first], self.polls[last], self.polls[first + 1 : last + 1]
        seconds, gpus = end.time - start.time, sorted(self._used) or range(len(self.gpus))
        states = [poll.gpus[gpu] for poll in inside for gpu in gpus]
        power = mean_of_known(state.power_watts for state in states)
        users = (self._poller.gpus[gpu].processes() for gpu in gpus)
        steps, batches, waiting = (
            None if after is None else (after - (before or 0)) / seconds
            for before, after in zip(self._totals[first], self._totals[last], strict=True)
        )
        return {
            "seconds": end.time - self.polls[0].time,
            "gpu_utilization": mean_of_known(state.utilization for state in states),
            "gpu_memory_bytes": largest(state.memory_bytes for state in states),
            "gpu_temperature_celsius": largest(state.temperature_celsius for state in states),
            "gpu_power_watts": None if power is None else power * len(gpus),
            "gpu_processes": largest(None if found is None else len(found) for found in users),
            "cpu_cores": (end.cpu_seconds - start.cpu_seconds) / seconds,
            "processes": end.processes,
            "steps_per_second": steps,
            "batches_per_second": batches,
            "data_wait_share": None if waiting is None else min(max(waiting, 0), 1),
        }

    def summary(self) -> Readings:
        """The readings while batches or steps came or, with neither, while the GPU ran."""
        self._reports.read()
        loaders, moments = self._reports.loaders, self.polls
        busy = [m.time for m in moments if any(m.gpus[gpu].utilization for gpu in self._used)]
        edges = [loader[edge] for loader in loaders for edge in ("first", "last")]
        edges = [*edges, *(tick.seconds for tick in self._reports.training or ())] or busy
        began, ended = min(edges, default=moments[0].time), max(edges, default=moments[-1].time)
        inside = [number for number, moment in enumerate(moments) if began <= moment.time <= ended]
        readings = self.between(inside[0], inside[-1]) if len(inside) > 1 else {}
        span, waited = max(ended - began, 1e-9), mean_wait(loaders)
        return {
            "training_seconds": span,
            "used_gpu": bool(self._used) or self._reports.on_gpu,
            "driver_error": self._driver.error if self._driver.broken else None,
            "gpus": [self.gpus[gpu].name for gpu in sorted(self._used)],
            **{key: readings.get(key) if self._used else None for key in _GPU_READINGS},
            "cpu_cores": readings.get("cpu_cores"),
            "data_wait_share": None if waited is None else min(waited / span, 1),
            **self._reports.steps(),
            **self._reports.settled,
            **self._reports.trend(),
            "loaders": merged(loaders, span),
            "disturbance": self._disturbance(inside[0], inside[-1]) if readings else None,
        }

    def _disturbance(self, first: int, last: int) -> str | None:
        """What others took between two polls, if that could mislead a verdict."""
        own = self.polls[last].cpu_seconds - self.polls[first].cpu_seconds
        causes = list(disturbance.between(self._loads[first], self._loads[last], own).causes)
        if any(self.gpus[gpu].in_use for gpu in self._used):
            causes.append("another process used its GPU")
        return " and ".join(causes) or None


_GPU_READINGS = (
    "gpu_utilization",
    "gpu_memory_bytes",
    "gpu_temperature_celsius",
    "gpu_power_watts",
)
