"""Frozen modules that each feed the next, of which only the last one's output is kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import digest, leaves, map_leaves, tensors
from trainsweep.runtime.caches.frozen_state import FrozenState
from trainsweep.runtime.caches.row_store import RowStore
from trainsweep.runtime.checks.results import are_alike
from trainsweep.runtime.randomness import torch_states

_MOST_STORES = 4  # each is for one shape of input, and one precision
_CALLS_BETWEEN_CHECKS = 4096  # of a hit against a miss
_PLAIN = (type(None), bool, int, float, str)
MOVES = "The weights of the part without gradients, or other tensors that it reads, still move."
_MIXES_ROWS = "A row of the frozen part's output depends on the other rows in its batch."


class Chain:
    def __init__(self, parts: list[nn.Module], in_place: list[bool], earlier: Any = None) -> None:
        """`earlier` are the arguments of a call that was made before there was a cache."""
        self.parts, self.in_place, self._earlier = parts, in_place, earlier
        self.stores: dict[Any, RowStore] = {}
        self.hits = self.misses = self._calls_with_hits = 0
        self.is_full = False
        self._state = FrozenState(parts)
        self.has_moved = False
        self.changed_calls = 0
        """The latest calls in a row in which it was not as it had been at first."""

    def compute(self, inputs: Any, count: int | None = None) -> Any:
        """Run the first `count` modules, or all."""
        self._state.unmark()
        result = self.parts[0]._call_impl(*inputs[0], **inputs[1])
        for part in self.parts[1:count]:
            result = part._call_impl(result)
        return result

    def result(self, inputs: Any, spare_bytes: Callable[[Tensor], float]) -> Any:
        """What `compute` gives. Raises `Unsupported` once it is known that keeping will not do."""
        batched = _batched(inputs)
        self.changed_calls = self.changed_calls + 1 if self._state.changed() else 0
        if not batched or self.changed_calls:  # as with a validation's `eval()`, for a while
            return self.compute(inputs)
        self._follow_weights()
        context = _context(inputs, batched)
        if context not in self.stores and len(self.stores) >= _MOST_STORES:
            self.misses += len(batched[0])
            return self.compute(inputs)
        if context not in self.stores:
            self._require_pure(inputs, len(batched[0]))
        store = self.stores.setdefault(context, RowStore())
        earlier, self._earlier = self._earlier, None
        if earlier and (own := _batched(earlier)) and _context(earlier, own) == context:
            self._fill(store, earlier, store.keys(own), spare_bytes(batched[0]))
        keys = store.keys(batched)
        known = sum(key in store.places for key in keys)
        self.hits, self.misses = self.hits + known, self.misses + len(keys) - known
        if known < len(keys) and (made := self._fill(store, inputs, keys, spare_bytes(batched[0]))):
            return made[0]
        result = store.get(keys)
        self._calls_with_hits += 1
        is_due = self._calls_with_hits % _CALLS_BETWEEN_CHECKS == 1
        if is_due and not are_alike(result, self.compute(inputs)):
            raise Unsupported("A kept output of the frozen part was not what it computes now.")
        self._state.mark()
        return result

    def _follow_weights(self) -> None:
        """Weights that are loaded once empty the cache. Those that keep moving end it."""
        if self._state.have_weights_moved():
            if self.has_moved and not self._calls_with_hits:
                raise Unsupported(MOVES)
            self.stores, self._state = {}, FrozenState(self.parts)
            self.has_moved, self._calls_with_hits = True, 0

    def _fill(self, store: RowStore, inputs: Any, keys: list[int], spare: float) -> list[Any]:
        """Compute the rows that are missing. Returns the batch's result in a list, if it has it."""
        missing = {key: row for row, key in enumerate(keys) if key not in store.places}
        is_whole = len(missing) == len(keys) or self.is_full
        draws = torch_states()
        result = self.compute(
            inputs if is_whole else _rows(inputs, list(missing.values()), len(keys))
        )
        if not self.is_full and torch_states() == draws:
            self.is_full = not store.put(list(missing), result, spare)
        if is_whole:
            return [result]
        return [] if all(key in store.places for key in missing) else [self.compute(inputs)]

    def _require_pure(self, inputs: Any, count: int) -> None:
        """Two parts of the batch, each by itself, must give the rows that the whole gives."""
        given = map_leaves(inputs, lambda own: own.clone() if isinstance(own, Tensor) else own)
        with self._state.noting_host_work() as work:
            whole = self.compute(given)
        hooked = (
            m
            for part in self.parts
            for m in part.modules()
            if m._forward_hooks or m._forward_pre_hooks
        )
        work += ["has a hook"] * any(hooked) + ["changes its input"] * (
            digest(given) != digest(inputs)
        )
        if work:
            raise Unsupported(f"The frozen part {work[0]}, which keeping its output would skip.")
        if any(own.shape[:1] != (count,) for own in tensors(whole)):
            raise Unsupported(_MIXES_ROWS)
        order = list(range(count))[::-1]
        for rows in (order[: count // 2], order[count // 2 :]) if count > 1 else ([0, 0],):
            try:
                is_alike = are_alike(
                    self.compute(_rows(inputs, rows, count)), _rows(whole, rows, count)
                )
            except (RuntimeError, ValueError, IndexError, AssertionError):
                is_alike = False
            if not is_alike:
                raise Unsupported(_MIXES_ROWS)


def _batched(inputs: Any) -> list[Tensor]:
    """The tensors that have a row for each sample. Empty unless all inputs are plain data."""
    found = leaves(inputs)
    given = [own for own in found if type(own) is Tensor and own.layout is torch.strided]
    if len(given) + sum(isinstance(own, _PLAIN) for own in found) < len(found):
        return []
    count = next((len(own) for own in given if own.dim()), 0)
    are_fixed = count and not any(own.requires_grad for own in given)
    return [own for own in given if own.shape[:1] == (count,)] if are_fixed else []


def _context(inputs: Any, batched: Sequence[Tensor]) -> tuple[Any, ...]:
    """All that the output depends on, beside the rows and the modules."""
    kind = batched[0].device.type
    precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    parts = (
        (own.shape[1:], own.dtype, own.device)
        if any(own is rows for rows in batched)
        else digest(own)
        for own in leaves(inputs)
    )
    return precision, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *inputs[1], *parts


def _rows(batch: Any, rows: list[int], count: int) -> Any:
    return map_leaves(
        batch,
        lambda own: own[rows] if isinstance(own, Tensor) and own.shape[:1] == (count,) else own,
    )
