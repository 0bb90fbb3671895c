"""Thread pools in a loader's workers. Torch limits its own there, but not NumPy's or OpenCV's."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterable
from functools import wraps
from pathlib import Path
from typing import Any

from torch.utils.data._utils import worker

_LEAST_TICKS = 30  # of a hundredth of a second each
_SETTERS = [
    f"{prefix}openblas_set_num_threads{suffix}"
    for prefix in ("", "scipy_")
    for suffix in ("", "64_")
]


def pools_share(workers: Iterable[int]) -> float | None:
    """Of these processes' CPU time, the share of the threads that are not Python's own."""
    pools = whole = 0
    for pid in workers:
        with contextlib.suppress(OSError, ValueError):
            tasks = sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda task: int(task.name))
            ticks = [
                sum(map(int, (task / "stat").read_text().rpartition(")")[2].split()[11:13]))
                for task in tasks
            ]
            # One of the others hands the batches over.
            pools, whole = pools + sum(ticks[1:]) * (len(ticks) > 2), whole + sum(ticks)
    return pools / whole if whole >= _LEAST_TICKS else None


def limit_in_workers() -> None:
    loop = worker._worker_loop

    @wraps(loop)
    def limited(*arguments: Any, **options: Any) -> None:
        if "cv2" in sys.modules:
            sys.modules["cv2"].setNumThreads(1)
        mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
        for library in (ctypes.CDLL(file) for file in mapped if "openblas" in Path(file).name):
            for name in _SETTERS:
                getattr(library, name, int)(1)
        loop(*arguments, **options)

    worker._worker_loop = limited
