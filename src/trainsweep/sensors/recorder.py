"""Reads sensors during a timed window, from another process so that training is not slowed."""

import bisect
import itertools
import math
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trainsweep.sensors import disturbance
from trainsweep.sensors.neighbours import NeighbourWatch
from trainsweep.sensors.poller import POLL_SECONDS, Poller, largest
from trainsweep.sensors.processes import ProcessTree

_TIMELINE_POINTS = 100


@dataclass(frozen=True)
class _Mark:
    time: float
    own_cpu_seconds: float
    energy_joules: float | None
    sm_activity: float | None
    """The mean since the previous mark."""


class Recorder:
    """Records sensors over a window, which calls to `mark` divide into segments.

    Make it before the trial starts CUDA, and take its `readings` once the trial has ended.
    """

    def __init__(self, uuids: Sequence[str]) -> None:
        self.poller = Poller(uuids)
        self._gpus = self.poller.gpus
        self._marks: list[_Mark] = []
        self._meter = disturbance.HostMeter()
        self._loads: list[tuple[disturbance.Counters, float]] = []
        """The machine's counters, each with the CPU seconds that were ours by then."""
        self._watches = [NeighbourWatch(gpu) for gpu in self._gpus]

    def close(self) -> None:
        for watch in self._watches:
            watch.close()
        self.poller.close()

    def poll(self, tree: ProcessTree) -> None:
        self.poller.poll(tree)
        self._note_load(tree)
        for watch in self._watches:
            watch.look(tree, timed=False)

    def mark(self, number: int, tree: ProcessTree) -> None:
        if number == 0:  # a window that is timed again starts afresh
            self.poller.polls, self._marks, self._loads = [], [], []
        self._note_load(tree)
        now, own = time.monotonic(), time.process_time()
        energy = _total(gpu.energy_joules() for gpu in self._gpus)
        activity = _mean(gpu.sm_activity() for gpu in self._gpus)
        self._marks.append(_Mark(now, own, energy, activity))
        for watch in self._watches:
            watch.look(tree, timed=True)

    def readings(self, weights: Sequence[float], samples: float) -> dict[str, Any]:
        """Return the readings, with each segment weighted by how often an epoch has one like it.

        `samples` is the number of samples that the weighted segments train on.
        """
        marks, times = self._marks, [mark.time for mark in self._marks]
        segments = list(zip(weights, marks[:-1], marks[1:], strict=True))
        polls = self.poller.between(times[0], times[-1])
        poll_weights = [weights[bisect.bisect(times, p.time - POLL_SECONDS) - 1] for p in polls]
        states = [gpu for poll in polls for gpu in poll.gpus]
        utilization = [
            _weighted_mean([poll.gpus[number].utilization for poll in polls], poll_weights)
            for number in range(len(self._gpus))
        ]
        energy = _total(_energy(weight, a, b) for weight, a, b in segments)
        energy = energy or None  # the counter moves ten times a second, so 0 means unread
        durations = [weight * (b.time - a.time) for weight, a, b in segments]
        # The power reading is an average over the last second, which blurs a short window.
        power = _weighted_mean([_total(g.power_watts for g in p.gpus) for p in polls], poll_weights)
        throttling = [gpu.throttling for gpu in states if gpu.throttling is not None]
        return {
            "gpu_utilization": _mean(utilization),
            "gpu_utilization_each": utilization or None,
            "sm_activity": _weighted_mean([b.sm_activity for _, _, b in segments], durations),
            "gpu_memory_bytes": largest(gpu.memory_bytes for gpu in states),
            "gpu_power_watts": energy / sum(durations) if energy else power,
            "energy_joules_per_sample": energy / samples if energy else None,
            "gpu_temperature_celsius": largest(gpu.temperature_celsius for gpu in states),
            "throttling": sorted(set().union(*throttling)) if throttling else None,
            **self._disturbance(),
            "missing_sensors": {k: v for gpu in self._gpus for k, v in gpu.missing.items()},
            "sensor_cores": (marks[-1].own_cpu_seconds - marks[0].own_cpu_seconds)
            / (times[-1] - times[0]),
            "timeline": self._timeline(),
        }

    def _note_load(self, tree: ProcessTree) -> None:
        ours = tree.cpu_seconds() + time.process_time()
        if not self._loads or ours >= self._loads[-1][1]:  # it falls once the trial has exited
            self._loads.append((self._meter.read(), ours))

    def _disturbance(self) -> dict[str, Any]:
        loads = [load for load in self._loads if load[0].time <= self._marks[-1].time]
        found = disturbance.Disturbance()
        if len(loads) > 1:
            found = disturbance.between(loads[0][0], loads[-1][0], loads[-1][1] - loads[0][1])
        others = [each for watch in self._watches if (each := watch.found())]
        causes = [*found.causes, *dict.fromkeys(each.cause for each in others if each.cause)]
        names = sorted({name for each in others for name in each.names})
        return {
            "other_gpu_processes": largest(len(each.names) for each in others),
            "other_gpu_process_names": names if others else None,
            "other_cpu_cores": found.other_cpu_cores,
            "stolen_cpu_share": found.stolen_cpu_share,
            "throttled_share": found.throttled_share,
            "disturbed": bool(causes) if causes or found.other_cpu_cores is not None else None,
            "disturbance": " and ".join(causes) or None,
        }

    def _timeline(self) -> dict[str, list[float | None]]:
        polls = [poll for poll in self.poller.polls if poll.time <= self._marks[-1].time]
        polls = polls[:: math.ceil(len(polls) / _TIMELINE_POINTS) or 1]
        return {
            "seconds": [round(poll.time - polls[0].time, 2) for poll in polls[1:]],
            "cpu_cores": [
                round(max(b.cpu_seconds - a.cpu_seconds, 0) / (b.time - a.time), 2)
                for a, b in itertools.pairwise(polls)
            ],
            "gpu_utilization": [_mean(gpu.utilization for gpu in poll.gpus) for poll in polls[1:]],
        }


def _energy(weight: float, start: _Mark, end: _Mark) -> float | None:
    if start.energy_joules is None or end.energy_joules is None:
        return None
    return weight * (end.energy_joules - start.energy_joules)


def _total(values: Iterable[float | None]) -> float | None:
    """Sum the values, or return None if any is missing: a partial sum would look complete."""
    parts = list(values)
    known = [part for part in parts if part is not None]
    return sum(known) if known and len(known) == len(parts) else None


def _mean(values: Iterable[float | None]) -> float | None:
    parts = list(values)
    total = _total(parts)
    return None if total is None else total / len(parts)


def _weighted_mean(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    known = [(v, w) for v, w in zip(values, weights, strict=True) if v is not None and w > 0]
    return statistics.fmean([v for v, _ in known], [w for _, w in known]) if known else None
