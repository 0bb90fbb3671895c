"""Answering the calls of frozen modules from a cache, within a model's own forward pass.

Within a chain, each module's output is deferred. Any use but the next module's call computes it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainsweep.errors import Unsupported
from trainsweep.runtime.caches.chain import Chain
from trainsweep.runtime.caches.frozen_look import FrozenCall
from trainsweep.runtime.caches.samples import MEMORY_SHARE
from trainsweep.runtime.deferred import Deferred, computed, deferred


class FrozenCache:
    def __init__(
        self, found: Sequence[FrozenCall], free_bytes: int, give_up: Callable[[str], Any]
    ) -> None:
        self._give_up, self._is_running, self._free = give_up, False, {"cpu": free_bytes}
        self._parts = [part for own in found for part in own.parts]
        for part in self._parts:  # the attribute of torch.compile, which no copy or file gets
            part._compiled_call_impl = partial(self._call, part)
        self.chains = {
            id(own.parts[0]): Chain(own.parts, own.in_place, own.inputs) for own in found
        }
        """By their first module."""

    def stop(self, reason: str) -> None:
        self.chains = {}
        self._give_up(reason)

    def fit_share(self, samples: int) -> float:
        stores = [
            next(iter(chain.stores.values())) for chain in self.chains.values() if chain.stores
        ]
        needed = samples * sum(store.row_bytes for store in stores)
        return min(MEMORY_SHARE * list(self._free.values())[-1] / max(needed, 1), 1.0)

    def _call(self, part: Any, /, *arguments: Any, **options: Any) -> Any:
        if self._is_running or torch.compiler.is_compiling() or torch._C._is_tracing():
            return part._call_impl(*arguments, **options)
        held: Any = arguments[0] if len(arguments) == 1 and not options else None
        is_waiting = type(held) is Deferred and held.value is None and "chain" in vars(held)
        if is_waiting and held.chain.parts[held.count] is part:
            chain, inputs, count = held.chain, held.inputs, held.count + 1
            held = held if chain.in_place[held.count] else None
        elif id(part) in self.chains:
            chain, inputs, count, held = (
                self.chains[id(part)],
                computed((arguments, options)),
                1,
                None,
            )
        else:
            arguments, options = computed((arguments, options))
            return part._call_impl(*arguments, **options)
        if count == len(chain.parts):
            result = self._running(self._result, chain, inputs)
            if held is not None:
                held.value = result
            return result
        held = deferred(self._used) if held is None else held
        vars(held).update(
            chain=chain, inputs=inputs, count=count
        )  # the modules it has been through
        return held

    def _running(self, function: Any, *arguments: Any) -> Any:
        before, self._is_running = self._is_running, True
        try:
            return function(*arguments)
        finally:
            self._is_running = before

    def _result(self, chain: Chain, inputs: Any) -> Any:
        try:
            if self.chains.get(id(chain.parts[0])) is chain:
                return chain.result(inputs, self._spare_bytes)
        except Unsupported as refusal:
            self.stop(str(refusal))
        return chain.compute(inputs)

    def _used(self, held: Any) -> Any:
        """Other code needs this output too, so the chain is parted there."""
        chain: Chain = held.chain
        count = held.count
        if self.chains.get(id(chain.parts[0])) is chain:
            self.chains[id(chain.parts[0])] = Chain(chain.parts[:count], chain.in_place)
            for number, part in list(enumerate(chain.parts))[count:]:
                if next(part.parameters(), None) is not None:
                    self.chains[id(part)] = Chain(chain.parts[number:], chain.in_place[number:])
                    break
        return self._running(chain.compute, held.inputs, count)

    def _spare_bytes(self, beside: Tensor) -> float:
        kind = beside.device.type
        if kind not in self._free:
            self._free[kind] = torch.cuda.mem_get_info(beside.device)[0]
        stores = (store for chain in self.chains.values() for store in chain.stores.values())
        return MEMORY_SHARE * self._free[kind] - sum(store.used_bytes for store in stores)
