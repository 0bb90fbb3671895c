"""Following the read of one sample to its first random step."""

from __future__ import annotations

import random
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from types import CodeType
from typing import Any

from trainsweep.runtime.places import is_users, library_folders

_DEEPEST, _MOST_CALLS = 10, 32  # that are followed, the latter from any one function
_OPAQUE = ("PIL", "numpy")
_ASKS_FOR_ENTROPY = ("getrandbits", "seed", "random")


@dataclass(frozen=True)
class Level:
    """A function that was running."""

    code: CodeType
    line: int
    scope: Mapping[str, Any]

    @property
    def owner(self) -> Any:
        """Its first argument."""
        return self.scope.get(self.code.co_varnames[0]) if self.code.co_argcount else None


@dataclass(frozen=True)
class TracedRead:
    sample: Any
    fixed_share: float
    """Of the read's time, before anything was drawn."""
    levels: list[Level]
    """From `__getitem__` inwards, when the first number was drawn. Empty if none was."""

    @property
    def users_level(self) -> Level | None:
        return next((own for own in self.levels if is_users(own.code.co_filename)), None)


def trace_read(dataset: Any, key: Any, draws: Callable[[], Any]) -> TracedRead:
    """Read a sample. `draws` gives a value that changes whenever a generator does."""
    tracer, earlier = _Tracer(draws, sys._getframe()), sys.gettrace()
    sys.settrace(tracer.on_call)
    try:
        sample = dataset[key]
    finally:
        sys.settrace(earlier)
    whole = tracer.seconds()
    return TracedRead(sample, tracer.fixed / whole if tracer.levels else 1.0, tracer.levels)


class _Tracer:
    """It looks at the generators at each call, and at each line that runs for the first time."""

    def __init__(self, draws: Callable[[], Any], caller: Any) -> None:
        self._draws, self._before = draws, draws()
        self._stack: list[list[Any]] = [[caller, 0, 0]]
        """For each frame that is followed: itself, its furthest line, and its calls so far."""
        self.levels: list[Level] = []
        self.fixed, self._began = 0.0, perf_counter()

    def seconds(self) -> float:
        return perf_counter() - self._began

    def on_call(self, frame: Any, *_: Any) -> Any:
        code, top = frame.f_code, self._stack[-1]
        if code.co_filename == random.__file__ and code.co_name in _ASKS_FOR_ENTROPY:
            self._look(has_drawn=True)
        if self.levels or frame.f_back is not top[0] or _is_opaque(frame):
            return None
        top[2] += 1
        if top[2] > _MOST_CALLS or len(self._stack) > _DEEPEST:
            return None
        self._look()
        self._stack.append([frame, frame.f_lineno, 0])
        return self._on_line

    def _on_line(self, frame: Any, event: str, _: Any) -> Any:
        if event == "return":
            self._look()
            self._stack.pop()
        elif event == "line" and frame.f_lineno > self._stack[-1][1]:
            self._look()
            self._stack[-1][1] = frame.f_lineno
        return self._on_line

    def _look(self, *, has_drawn: bool = False) -> None:
        if self.levels:
            return
        seconds = self.seconds()
        if has_drawn or self._draws() != self._before:
            self.levels = [
                Level(frame.f_code, line, ChainMap(dict(frame.f_locals), frame.f_globals))
                for frame, line, _ in self._stack[1:]
            ]
        else:
            self.fixed = seconds
        self._began = perf_counter() - seconds  # looking is no part of the read


def _is_opaque(frame: Any) -> bool:
    file, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
    is_standard = file.startswith(library_folders()[0]) and "-packages/" not in file
    return is_standard or package in _OPAQUE
