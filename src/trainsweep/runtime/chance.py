"""Noticing a read that asks the clock, the system's entropy or its process's seed.

No generator's state shows those. Wrapping their sources costs next to nothing, but misses a
function that was imported by its name, or is a method in C. Following every call sees those too,
and is slow.
"""

from __future__ import annotations

import contextlib
import datetime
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
_CLOCK_NAMES = tuple(
    name + unit
    for name in ("time", "perf_counter", "monotonic", "process_time", "thread_time")
    for unit in ("", "_ns")
)
_CONVERTERS = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
"""Each reads the clock if it gets no more than this many arguments."""
CLOCKS = tuple(getattr(time, name) for name in _CLOCK_NAMES)
_URANDOM = os.urandom
_DATES = ("now", "utcnow", "today")
NAMES = (*_CLOCK_NAMES, *_DATES, "seed", "initial_seed", "urandom")
"""Code that uses one of these has each of its calls followed."""
_SOURCES = (
    (torch, "initial_seed", SEED),
    (torch.random, "initial_seed", SEED),
    (WorkerInfo, "__getattribute__", SEED),
    (os, "urandom", ENTROPY),
    (random, "_urandom", ENTROPY),  # from which NumPy seeds a new generator
    (random.Random, "seed", ENTROPY),
    *((time, name, CLOCK) for name in (*_CLOCK_NAMES, *_CONVERTERS)),
)


def chance_in(frame: Any, event: str, called: Any) -> str | None:
    """What a call asks for, from the arguments of a `sys.setprofile` function."""
    name = called.__name__ if event == "c_call" else frame.f_code.co_name
    if name == "initial_seed" or (
        name == "get_worker_info" and "seed" in frame.f_back.f_code.co_names
    ):
        return SEED
    if event != "c_call":
        is_unseeded = event == "call" and name == "seed" and frame.f_locals.get("a", 0) is None
        return ENTROPY if is_unseeded else None
    owner = getattr(called, "__self__", None)
    if called is _URANDOM or (name == "seed" and isinstance(owner, torch.Generator)):
        return ENTROPY
    is_date = name in _DATES and isinstance(owner, type) and issubclass(owner, datetime.date)
    return CLOCK if (is_date or called in CLOCKS) and is_users(frame.f_code.co_filename) else None


@contextlib.contextmanager
def noting_chance(*, follows_calls: bool) -> Iterator[set[str]]:
    """Gives what this thread has asked for so far. Each completes 'the data set ...'."""
    asked, thread = set[str](), threading.get_ident()

    def noted(function: Any, name: str, reason: str) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            caller = sys._getframe(1).f_code
            is_harmless = (
                (reason == CLOCK and not is_users(caller.co_filename))
                or len(arguments) > _CONVERTERS.get(name, len(arguments))
                or (name == "__getattribute__" and arguments[1] != "seed")
                or (name == "seed" and [*arguments[1:], options.get("a")][0] is not None)
            )
            if not is_harmless and threading.get_ident() == thread:
                asked.add(reason)
            return function(*arguments, **options)

        return call

    def follow(*call: Any) -> None:
        if reason := chance_in(*call):
            asked.add(reason)

    profiler, functions = sys.getprofile(), [getattr(holder, name) for holder, name, _ in _SOURCES]
    for function, (holder, name, reason) in zip(functions, _SOURCES):
        setattr(holder, name, noted(function, name, reason))
    if follows_calls:
        sys.setprofile(follow)
    try:
        yield asked
    finally:
        if follows_calls:
            sys.setprofile(profiler)
        for function, (holder, name, _) in zip(functions, _SOURCES):
            setattr(holder, name, function)
