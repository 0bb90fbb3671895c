"""Short cuts past the wrappers in `patches.py`, for `watch`.

A step's arithmetic empties the CPU's caches, so each line that the hook runs is costly. While the
same loader feeds the same models, these only keep the time and count batches and steps. Any other
call takes the full way. Samples, tokens and losses go uncounted, and `watch` reports none.
"""

from __future__ import annotations

from functools import wraps
from threading import get_ident
from typing import Any, Callable

from torch import is_grad_enabled

from trainsweep.hook.observer import Observer
from trainsweep.hook.phases import BACKWARD, DATA, FORWARD, OTHER, UPDATE

Wrapper = Callable[..., Any]
seen: Observer


def follow(observer: Observer) -> None:
    global seen
    seen = observer


def module_call(full: Wrapper, original: Wrapper, is_traced: Callable[[], bool]) -> Wrapper:
    @wraps(original)
    def call(module: Any, /, *arguments: Any, **options: Any) -> Any:
        if is_traced() or (seen.inside and seen.nested is None):
            return original(module, *arguments, **options)
        model = seen.models.get(id(module))
        if not (model and model.trains and seen.steady == get_ident() and is_grad_enabled()):
            return full(module, *arguments, **options)
        before, seen.inside = seen.phases.switch(FORWARD), True
        try:
            return original(module, *arguments, **options)
        finally:
            seen.inside = False
            seen.phases.switch(OTHER if before == UPDATE else before)

    return call


def backward(full: Wrapper, original: Wrapper, is_traced: Callable[[], bool]) -> Wrapper:
    @wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        if is_traced() or seen.inside or seen.steady != get_ident():
            return full(*arguments, **options)
        before, seen.inside = seen.phases.switch(BACKWARD), True
        try:
            return original(*arguments, **options)
        finally:
            seen.inside = False
            seen.phases.switch(UPDATE if seen.stepping else before)

    return call


def next_batch(full: Wrapper, original: Wrapper) -> Wrapper:
    @wraps(original)
    def call(iterator: Any) -> Any:
        current, phases = seen.feeding, seen.phases
        is_steady = not seen.inside and seen.steady == get_ident() and phases.now < seen.next_tick
        if not (is_steady and current and vars(iterator).get("_trainsweep") is current):
            return full(iterator)
        before, seen.inside = phases.switch(DATA), True
        began, record = phases.now, current.record
        try:
            batch = original(iterator)
        except StopIteration:
            current.spent, seen.steady = True, None
            raise
        finally:
            seen.inside = False
            phases.switch(before)
            record.wait_seconds += phases.now - began
            record.last = phases.now
        record.batches += 1
        seen.fed_at = seen.steps
        return batch

    return call


def before_update(full: Wrapper, is_traced: Callable[[], bool]) -> Wrapper:
    def hook(optimizer: Any, *_: Any) -> None:
        if is_traced() or seen.inside or seen.steady != get_ident():
            return full(optimizer)  # type: ignore[no-any-return]
        seen.stepping.append(optimizer)
        seen.phases.switch(UPDATE)
        return None

    return hook


def after_update(full: Wrapper, is_traced: Callable[[], bool]) -> Wrapper:
    def hook(optimizer: Any, *_: Any) -> None:
        is_steady = not (is_traced() or seen.inside) and seen.steady == get_ident()
        if not (is_steady and len(seen.stepping) == 1 and seen.count_step(id(optimizer))):
            return full(optimizer)  # type: ignore[no-any-return]
        seen.stepping.pop()
        seen.phases.switch(OTHER)
        return None

    return hook
