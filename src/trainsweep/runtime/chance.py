"""Noticing a read that asks the clock, the system's entropy or its process's seed.

No generator's state shows those. This costs a read next to nothing, so all samples can be watched.
"""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data._utils.worker import WorkerInfo

from trainsweep.runtime.places import is_users

SEED, CLOCK = "asks for its process's seed", "reads the clock"
ENTROPY = "draws from a generator that it does not seed"
CLOCKS = ("time", "time_ns", "perf_counter", "monotonic")
_SOURCES = (
    (torch, "initial_seed", SEED),
    (torch.random, "initial_seed", SEED),
    (WorkerInfo, "__getattribute__", SEED),
    (os, "urandom", ENTROPY),
    (random, "_urandom", ENTROPY),  # from which NumPy seeds a new generator
    (random.Random, "seed", ENTROPY),
    *((time, name, CLOCK) for name in CLOCKS),
)


@contextlib.contextmanager
def noting_chance() -> Iterator[set[str]]:
    """Gives what this thread has asked for so far. Each completes 'the data set ...'."""
    asked, thread = set[str](), threading.get_ident()

    def noted(function: Any, name: str, reason: str) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            caller = sys._getframe(1).f_code
            is_harmless = (
                (reason == CLOCK and not is_users(caller.co_filename))
                or (name == "__getattribute__" and arguments[1] != "seed")
                or (name == "seed" and [*arguments[1:], options.get("a")][0] is not None)
            )
            if not is_harmless and threading.get_ident() == thread:
                asked.add(reason)
            return function(*arguments, **options)

        return call

    functions = [getattr(holder, name) for holder, name, _ in _SOURCES]
    for function, (holder, name, reason) in zip(functions, _SOURCES):
        setattr(holder, name, noted(function, name, reason))
    try:
        yield asked
    finally:
        for function, (holder, name, _) in zip(functions, _SOURCES):
            setattr(holder, name, function)
