"""What others took from a training: its cores, time stolen by the host, and a container's quota."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from trainsweep.sensors import containers

_STAT = Path("/proc/stat")
# Beyond this load, busy threads begin to share physical cores and to wait for each other.
_CROWDED = 0.75
_LEAST_CORES, _LEAST_SHARE = 0.2, 0.05  # of the training's own load
_LEAST_SECONDS = 0.15  # the kernel counts in hundredths of a second, for each core and process
_STOLEN_SHARE = _THROTTLED_SHARE = 0.1


@dataclass(frozen=True)
class Counters:
    """Running totals, over the cores that this process may use."""

    time: float
    cores: int
    busy_seconds: float | None
    stolen_seconds: float | None
    quota: float | None = None
    container: tuple[float | None, int, int] = (None, 0, 0)
    """As `containers.cpu_usage` gives it, for the group with the lowest quota."""


class HostMeter:
    def __init__(self) -> None:
        self._names = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        self._quotas = containers.cpu_quotas()
        self._group = min(self._quotas, key=self._quotas.__getitem__, default=None)

    def read(self) -> Counters:
        rows = [line.split() for line in containers.read(_STAT).splitlines() if line[:3] == "cpu"]
        ticks = [list(map(int, row[1:9])) for row in rows if row[0] in self._names and len(row) > 8]
        now, tick = time.monotonic(), 1 / os.sysconf("SC_CLK_TCK")
        busy = stolen = None
        if any(map(any, ticks)):  # some sandboxes give only zeros
            # By what is not idle, which the kernel times exactly. Interrupts may be our own doing.
            busy = len(ticks) * now - tick * sum(sum(row[3:]) for row in ticks)
            stolen = tick * sum(row[7] for row in ticks)
        if self._group is None:
            return Counters(now, len(self._names), busy, stolen)
        usage = containers.cpu_usage(self._group)
        return Counters(now, len(self._names), busy, stolen, self._quotas[self._group], usage)


@dataclass(frozen=True)
class Disturbance:
    other_cpu_cores: float | None = None
    stolen_cpu_share: float | None = None
    throttled_share: float | None = None
    causes: tuple[str, ...] = ()
    """In words, what took enough to move a figure."""


def between(start: Counters, end: Counters, own_cpu_seconds: float) -> Disturbance:
    """What others took while the training, with its workers, used `own_cpu_seconds`."""
    seconds, causes = end.time - start.time, []
    own, least = own_cpu_seconds / seconds, max(_LEAST_CORES, _LEAST_SECONDS / seconds)
    others = stolen_share = throttled = None
    if (busy := _rise(start.busy_seconds, end.busy_seconds)) is not None:
        others = max(busy / seconds - own, 0.0)
        if min(others, own + others - _CROWDED * end.cores) >= max(least, _LEAST_SHARE * own):
            causes.append(f"other processes used {others:.1f} of its {end.cores} cores")
        stolen = _rise(start.stolen_seconds, end.stolen_seconds) or 0.0
        stolen_share = stolen / max(stolen + busy, stolen, 1e-9)
        if stolen_share >= _STOLEN_SHARE and stolen >= max(_LEAST_SECONDS, _LEAST_SHARE * seconds):
            causes.append(f"the virtual machine's host took {stolen_share:.0%} of its CPU time")
    used, periods, stopped = map(_rise, start.container, end.container)
    if periods and end.quota:
        throttled = (stopped or 0) / periods
        # Its own workers may use the quota up, and that is no disturbance.
        beside = (others or 0.0) if used is None else used / seconds - own
        if throttled >= _THROTTLED_SHARE and beside >= min(least, end.quota / 4):
            causes.append(
                f"other processes used {beside:.1f} of the container's {end.quota:g} cores"
            )
    return Disturbance(others, stolen_share, throttled, tuple(causes))


def load_now(seconds: float = 0.3) -> tuple[float, float] | None:
    """The cores that others use now, and those that there are. None where that cannot be read."""
    meter = HostMeter()
    start = meter.read()
    time.sleep(seconds)
    end = meter.read()
    loads = [(_rise(start.busy_seconds, end.busy_seconds), float(end.cores))]
    loads.append((_rise(start.container[0], end.container[0]), end.quota or 1))
    known = [(max(used, 0) / (end.time - start.time), of) for used, of in loads if used is not None]
    return max(known, key=lambda load: load[0] / load[1], default=None)


def _rise(before: float | None, after: float | None) -> float | None:
    return None if before is None or after is None else after - before
