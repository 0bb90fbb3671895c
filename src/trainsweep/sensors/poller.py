"""Samples of some GPUs and of a tree of processes, over time."""

import contextlib
import statistics
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from trainsweep.sensors.gpu import Gpu, GpuSample
from trainsweep.sensors.processes import ProcessTree

POLL_SECONDS = 0.2  # NVML refreshes utilisation no faster, and it describes the period just past


@dataclass(frozen=True)
class Poll:
    time: float
    """On the monotonic clock."""
    cpu_seconds: float
    """The CPU time that the process tree has used so far."""
    processes: int
    gpus: list[GpuSample]


class Poller:
    def __init__(self, uuids: Sequence[str]) -> None:
        self.gpus = [Gpu(uuid) for uuid in uuids]
        self.polls: list[Poll] = []

    def poll(self, tree: ProcessTree | None = None) -> Poll:
        earlier = self.polls[-1].cpu_seconds if self.polls else 0.0
        samples = [gpu.sample() for gpu in self.gpus]
        used, size = (max(tree.cpu_seconds(), earlier), tree.size) if tree else (earlier, 0)
        self.polls.append(Poll(time.monotonic(), used, size, samples))
        return self.polls[-1]

    def between(self, began: float, ended: float) -> list[Poll]:
        """Return the polls whose whole sampling period lies between the two times."""
        return [poll for poll in self.polls if began + POLL_SECONDS < poll.time <= ended]

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """Poll the GPUs from a thread, for work that runs in this very process."""
        done = threading.Event()

        def keep_polling() -> None:
            while self.gpus and not done.wait(POLL_SECONDS):
                self.poll()

        threading.Thread(target=keep_polling, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def close(self) -> None:
        for gpu in self.gpus:
            gpu.close()


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def largest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
