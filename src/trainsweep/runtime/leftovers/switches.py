"""Debugging switches and clean-ups: noticing the calls that ask for them, and leaving those out."""

from __future__ import annotations

import gc
import os
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import wraps
from time import perf_counter
from typing import Any, Callable

from trainsweep.runtime.places import Place, is_users, users_line

BLOCKING, ANOMALY, SYNCHRONIZE = "CUDA_LAUNCH_BLOCKING", "anomaly", "torch.cuda.synchronize()"
_MOST_SHARE = 0.005  # of the time, for a clean-up that is dropped
_GROWTH = 1.25  # of the memory in use, after which it runs all the same


@dataclass
class CallTally:
    count: int = 0
    seconds: float = 0.0
    due: float = 0.0
    memory: int = 0


dropped: set[str] = set()
"""The names of those that do nothing."""
asked: dict[str, Place | None] = {}
"""The switches that were turned on, each with its line."""
calls: dict[tuple[str, Place], CallTally] = defaultdict(CallTally)
stops_at_nan = False
"""Whether the script now counts on anomaly detection to raise, though that is off."""
_own: dict[str, Any] = {}


def follow_environment() -> None:
    """CUDA reads its variable when it starts, so this must come before the script's first line."""
    if os.environ.get(BLOCKING) == "1":
        asked.setdefault(BLOCKING, None)
        if BLOCKING in dropped:
            os.unsetenv(BLOCKING)  # the script still reads it in `os.environ`

    def around(put: Any) -> Any:
        def putenv(name: Any, value: Any) -> None:
            if (os.fsdecode(name), os.fsdecode(value)) == (BLOCKING, "1"):
                asked[BLOCKING] = users_line()
                value = "0" if BLOCKING in dropped else value
            put(name, value)

        return putenv

    _wrap(os, "putenv", around)
    _wrap(gc, "collect", lambda collect: _counted("gc.collect()", collect))


def follow_torch(torch: Any) -> None:
    def around(switch: Any) -> Any:
        def set_anomaly_enabled(enabled: bool, *more: Any, **options: Any) -> None:
            global stops_at_nan
            stops_at_nan = bool(enabled and ANOMALY in dropped and all([*more, *options.values()]))
            if enabled:
                asked[ANOMALY] = users_line()
            switch(enabled and ANOMALY not in dropped, *more, **options)

        return set_anomaly_enabled

    _wrap(torch, "set_anomaly_enabled", around)
    _wrap(torch.cuda, "empty_cache", lambda own: _counted("torch.cuda.empty_cache()", own))
    _wrap(torch.cuda, "synchronize", lambda own: _counted(SYNCHRONIZE, own))


def _wrap(holder: Any, name: str, around: Callable[[Any], Any]) -> None:
    if (found := getattr(holder, name)) is not _own.get(name):
        _own[name] = wraps(found)(around(found))
        setattr(holder, name, _own[name])


def _counted(name: str, function: Any) -> Any:
    """A clean-up that is dropped still runs now and then, in case the script needs it."""

    def call(*arguments: Any, **options: Any) -> Any:
        caller = sys._getframe().f_back
        if caller and caller.f_code.co_name == "noted":  # `noting_waits` is in between
            caller = caller.f_back
        if caller is None or not is_users(caller.f_code.co_filename):
            return function(*arguments, **options)
        tally = calls[name, (os.path.abspath(caller.f_code.co_filename), caller.f_lineno)]  # noqa: PTH100
        tally.count, began = tally.count + 1, perf_counter()
        if name in dropped and (
            name == SYNCHRONIZE or (began < tally.due and _memory() < tally.memory)
        ):
            return 0 if name.startswith("gc") else None
        result = function(*arguments, **options)
        seconds = perf_counter() - began
        tally.seconds += seconds
        if name in dropped:
            tally.due, tally.memory = began + seconds / _MOST_SHARE, int(_GROWTH * _memory())
        return result

    return call


def _memory() -> int:
    if "torch" not in sys.modules:
        return 0
    from trainsweep.runtime.machine import memory_in_use

    used = memory_in_use()
    return used["GPU"] or used["main"] or 0
