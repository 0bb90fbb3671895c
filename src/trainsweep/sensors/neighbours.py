"""Which other processes are on a trial's GPU, and whether they disturb it.

One that was there before the trial counts only if the GPU is busy without us: a desktop or an MPS
server holds a context for good. One that arrives counts unless it is the trial's own.
"""

import statistics
import threading
import time
from collections import Counter
from dataclasses import dataclass

from trainsweep.sensors.driver import BUSY_PERCENT
from trainsweep.sensors.gpu import Gpu
from trainsweep.sensors.processes import ProcessTree, in_host_namespace, label

_LAG_SECONDS = 2.0  # utilisation is that of the last whole period, which takes up to a second
_LOOK_SECONDS = 0.05
_REMEMBERED_SECONDS = 30.0
_MPS_SERVER = "nvidia-cuda-mps"  # it starts for its first client, and its clients are listed too

_found_busy: dict[tuple[str, frozenset[int]], float] = {}
"""When a wait last ended with a GPU still busy beside these processes."""


@dataclass(frozen=True)
class Neighbours:
    names: tuple[str, ...]
    """Every other process, idle or not."""
    cause: str | None = None
    """In words, those that disturbed the trial."""


class NeighbourWatch:
    """Make it before the trial starts CUDA, and ask for `found` once its processes have ended."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._began = gpu, time.monotonic()
        self._before = self._listed()
        self._set_up: list[tuple[float, float, bool]] = []
        """The seconds since the start, the utilisation, and whether no process had arrived yet."""
        self._seen: Counter[int] = Counter()
        self._unconfirmed: Counter[int] = Counter()
        self._ours: set[int] = set()
        self._labels: dict[int, str] = {}
        self._surplus = 0
        self._stopped = threading.Event()
        if self._before:
            self._read_load()
            threading.Thread(target=self._follow_set_up, daemon=True).start()

    def look(self, tree: ProcessTree, *, timed: bool) -> None:
        """List the processes. They count once a look is `timed`: known to be within the window."""
        self.close()
        listed = self._listed() or Counter()
        self._unconfirmed |= listed
        self._ours |= tree.pids()
        self._labels |= {pid: label(pid) for pid in listed if pid not in self._labels}
        if timed:
            self._seen |= self._unconfirmed
            arrived = listed - (self._before or Counter())
            self._surplus = max(self._surplus, arrived.total() - tree.size)

    def close(self) -> None:
        self._stopped.set()

    def found(self) -> Neighbours | None:
        """None where the driver does not list processes."""
        if self._before is None:
            return None
        deadline = time.monotonic() + _LAG_SECONDS
        earlier, arrived = self._seen & self._before, self._seen - self._before
        # In a container NVML may give the host's ids, which name nothing here, or something else.
        local = not self._ours.isdisjoint(arrived) if arrived else in_host_namespace()
        if local:
            stayed = [pid for pid in earlier.elements() if pid not in self._ours]
            came = [pid for pid in arrived.elements() if pid not in self._ours]
        else:
            stayed, came = list(earlier.elements()), self._outliving(arrived, deadline)
        names = [self._labels[pid] if local else f"pid {pid}" for pid in (*stayed, *came)]
        names += [] if local else ["unnamed"] * (self._surplus - len(came))
        counted = [name for name in names[len(stayed) :] if not name.startswith(_MPS_SERVER)]
        busy = self._busy_in_set_up(trial_listed=bool(arrived)) if stayed else False
        if busy is None:
            busy = self._stays_busy(stayed, deadline)
        if busy is not False:
            counted += [n for n in names[: len(stayed)] if busy or not n.startswith(_MPS_SERVER)]
        verb = "may have used" if busy is None else "used"
        cause = f"another process {verb} its GPU: {', '.join(counted)}" if counted else None
        return Neighbours(tuple(names), cause)

    def _listed(self) -> Counter[int] | None:
        found = self._gpu.processes()
        return None if found is None else Counter(pid for pid, _ in found)

    def _follow_set_up(self) -> None:
        while not self._stopped.wait(_LOOK_SECONDS):
            self._read_load()

    def _read_load(self) -> None:
        if (load := self._gpu.utilization()) is not None:
            alone = not (self._listed() or Counter()) - (self._before or Counter())
            self._set_up.append((time.monotonic() - self._began, load, alone))

    def _busy_in_set_up(self, *, trial_listed: bool) -> bool | None:
        """Whether others worked while the trial was set up. None where the readings do not tell."""
        idle_at = [seconds for seconds, load, _ in self._set_up if load < BUSY_PERCENT]
        if not trial_listed:  # as under some MPS servers, so any load may be its own
            return False if idle_at else None
        alone = [(seconds, load) for seconds, load, is_alone in self._set_up if is_alone]
        # The first stretch of load may be the end of the previous trial.
        first = next((seconds for seconds, load in alone if load >= BUSY_PERCENT), -1)
        idle_at = [seconds for seconds in idle_at if seconds > first]
        since = min([*idle_at, _LAG_SECONDS])
        if loads := [load for seconds, load in alone if seconds >= since]:
            return statistics.fmean(loads) >= BUSY_PERCENT
        return False if idle_at else None

    def _stays_busy(self, pids: list[int], deadline: float) -> bool | None:
        """Wait for the trial's own load to leave the readings. None if there are none."""
        key = self._gpu.uuid, frozenset(pids)
        if key in _found_busy and time.monotonic() - _found_busy[key] < _REMEMBERED_SECONDS:
            return True
        while (load := self._gpu.utilization()) is not None and load >= BUSY_PERCENT:
            if time.monotonic() >= deadline:
                _found_busy[key] = time.monotonic()
                return True
            time.sleep(_LOOK_SECONDS)
        return None if load is None else False

    def _outliving(self, arrived: Counter[int], deadline: float) -> list[int]:
        """The arrivals that are still there. Ours have ended, but may be listed a little longer."""
        if arrived.total() < 2:  # one is the trial
            return []
        while (left := arrived & (self._listed() or Counter())) and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
        return list(left.elements())
