"""Finding, in one step, the modules whose outputs depend on their input alone."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from trainsweep.runtime.batches import leaves, tensors
from trainsweep.runtime.machine import has_batch_norm, is_capturing
from trainsweep.runtime.places import Place, users_line
from trainsweep.runtime.randomness import draws_with

_LEAST_SHARE = 0.03  # of all calls' time, for a chain


@dataclass
class FrozenCall:
    """The call of one frozen module or, once joined, of several that each feed the next."""

    parts: list[nn.Module]
    seconds: float
    place: Place | None
    gave: Any
    """A weak reference to its result, if that is one tensor."""
    inputs: Any = None
    """Its arguments, where they are wanted."""
    in_place: list[bool] = field(default_factory=list)
    follows: bool = False
    """Whether its argument is what the call before it gave."""
    repeats: bool = True
    """False if something was drawn on the way to its input."""


class FrozenLook:
    def __init__(self, *, keeps_inputs: bool) -> None:
        self._keeps_inputs = keeps_inputs
        self._calls: list[FrozenCall] = []
        self._trained: set[int] = set()
        self._depth, self._seconds = 0, 0.0
        self._draws, self._is_drawn = _draws(), False

    def call(self, run: Any, module: Any, arguments: Any, options: Any) -> Any:
        """Make a module's call, at any depth."""
        if is_capturing():
            return run(module, *arguments, **options)
        given = tensors((arguments, options))
        may_be = not any(own.requires_grad for own in given) and not (
            torch.is_grad_enabled() and any(own.requires_grad for own in module.parameters())
        )
        if not self._depth:  # draws between two models' calls are taken to make their input
            self._is_drawn, self._draws = self._is_drawn or _draws() != self._draws, _draws()
        before, first = _draws() if may_be else None, len(self._calls)
        inputs = (arguments, options) if may_be and self._keeps_inputs else None
        began = _clock(given if may_be else ())
        self._depth += 1
        try:
            result = run(module, *arguments, **options)
        finally:
            self._depth -= 1
        seconds = _clock(given if may_be else ()) - began
        if not may_be:
            self._trained.add(id(module))
        else:
            del self._calls[first:]  # those of its own modules
            if _draws() == before and not has_batch_norm([module]) and _is_data(result):
                alone = arguments[0] if len(arguments) == 1 and not options else None
                last = self._calls[-1].gave() if self._calls else None
                self._calls.append(
                    FrozenCall(
                        [module],
                        seconds,
                        users_line(),
                        _reference(result),
                        inputs,
                        [result is alone],
                        last is not None and last is alone,
                        not self._is_drawn and before == self._draws,
                    )
                )
        if not self._depth:
            self._seconds, self._draws = self._seconds + seconds, _draws()
        return result

    def chains(self) -> list[FrozenCall]:
        """Those that take time, and begin with a module that has weights."""
        found: list[FrozenCall] = []
        is_open = False
        for call in self._calls:
            (part,) = call.parts
            weights = list(part.parameters())
            if weights and (
                id(part) in self._trained or any(own.grad is not None for own in weights)
            ):
                is_open = False
            elif is_open and call.follows:
                found[-1].parts.append(part)
                found[-1].in_place += call.in_place
                found[-1].seconds += call.seconds
            elif is_open := bool(weights):
                found.append(replace(call, parts=[part], in_place=[False]))
        return [chain for chain in found if chain.seconds >= _LEAST_SHARE * self._seconds]


def _draws() -> Any:
    on_gpu = torch.cuda.get_rng_state().numpy().tobytes() if torch.cuda.is_initialized() else None
    return draws_with(()), on_gpu


def _clock(given: Any) -> float:
    for device in {own.device for own in given if own.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return perf_counter()


def _reference(result: Any) -> Any:
    return weakref.ref(result) if type(result) is Tensor else lambda: None


def _is_data(result: Any) -> bool:
    found = leaves(result)
    are_plain = all(isinstance(own, Tensor) or own is None for own in found)
    return are_plain and not any(own.requires_grad for own in tensors(found))
