"""GPU utilisation, polled by a thread, for work that runs in this very process."""

import statistics
import threading
import time
from collections.abc import Sequence
from typing import Self

from trainsweep.sensors.gpu import Gpu
from trainsweep.sensors.recorder import POLL_SECONDS


class UtilizationLog:
    def __init__(self, uuids: Sequence[str]) -> None:
        self._gpus = [Gpu(uuid) for uuid in uuids]
        self._samples: list[tuple[float, float]] = []
        self._done = threading.Event()

    def __enter__(self) -> Self:
        if self._gpus:
            threading.Thread(target=self._poll, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def mean(self, began: float, ended: float) -> float | None:
        """Between two readings of the monotonic clock. None if that was too short to see."""
        inside = [value for at, value in self._samples if began + POLL_SECONDS <= at <= ended]
        return statistics.fmean(inside) if inside else None

    def _poll(self) -> None:
        while not self._done.wait(POLL_SECONDS):
            values = (gpu.sample().utilization for gpu in self._gpus)
            self._samples += [(time.monotonic(), value) for value in values if value is not None]
