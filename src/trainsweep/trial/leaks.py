"""Find memory that grows from step to step, without touching the timed loop.

Memory is read before and after the timing. Only if it grew do a few more passes follow, and only
growth in every one of them is a leak: allocators and caches grow too, but they level off.
"""

import contextlib
import ctypes
import gc
import itertools

import psutil
import torch

from trainsweep.process.jobs import Channel
from trainsweep.training.loop import Loop
from trainsweep.training.order import Pass

_PASSES = 4
_FIRST_EPOCH = 2**21
# The least growth in one pass that counts. The GPU's figure is exact; the host's moves in pages.
_FLOOR_BYTES = {"gpu": 1024, "host": 512 * 1024}


def memory_in_use(loop: Loop) -> dict[str, int]:
    host = psutil.Process().memory_info()
    used = {"host": host.rss - host.shared}  # pages of mapped files are a cache
    if loop.replicas:
        used["gpu"] = sum(map(torch.cuda.memory_allocated, set(loop.replicas)))
    return used


def find_leaks(
    loop: Loop, channel: Channel, before: dict[str, int], timed_updates: int
) -> dict[str, float]:
    """The bytes leaked in each step, for "host" and "gpu". 0 where no steady growth shows."""
    now = memory_in_use(loop)
    suspects = {kind for kind in now if now[kind] - before[kind] >= _FLOOR_BYTES[kind]}
    levels, steps = [], 0
    for number in range(_PASSES + 1):
        if not any(loop.group.gather(suspects)):
            break
        goal = loop.updates + max(timed_updates // _PASSES, 2)
        while number and loop.updates < goal:
            for batch in loop.batches(Pass(_FIRST_EPOCH + number, max_updates=goal - loop.updates)):
                loop.step(batch)
                channel.beat()
                steps += 1
        levels.append(_settled_memory(loop))
        suspects = {kind for kind in suspects if _grows_steadily([at[kind] for at in levels], kind)}
    rates = loop.group.gather(
        {kind: (levels[-1][kind] - levels[0][kind]) / steps for kind in suspects}
    )
    return {kind: max(rank.get(kind, 0.0) for rank in rates) for kind in now}


def leak_notes(rates: dict[str, float]) -> list[str]:
    places = {"gpu": "GPU", "host": "Host"}
    return [
        f"{places[kind]} memory leaks: it grows with every step. Look for tensors kept in a list"
        " or summed without .detach(), or a cache without a limit."
        for kind, rate in rates.items()
        if rate
    ]


def _settled_memory(loop: Loop) -> dict[str, int]:
    loop.pacer.wait()
    gc.collect()
    with contextlib.suppress(AttributeError):  # glibc keeps what was freed, unless asked
        ctypes.CDLL(None).malloc_trim(0)
    return memory_in_use(loop)


def _grows_steadily(levels: list[int], kind: str) -> bool:
    growths = [after - before for before, after in itertools.pairwise(levels)]
    return all(growth >= max(_FLOOR_BYTES[kind], max(growths) / 4) for growth in growths)
