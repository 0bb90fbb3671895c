"""A module's outputs, row by row, under a hash of the input's row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainsweep.runtime.batches import leaves, tensors, with_leaves
from trainsweep.runtime.held import on_device

_WORDS = {1: torch.uint8, 2: torch.int16}


class RowStore:
    def __init__(self) -> None:
        self.places: dict[int, int] = {}
        self.row_bytes = 0
        self._factors: list[Tensor] = []
        self._template: Any = None
        self._columns: list[Tensor] = []
        self._layouts: list[tuple[int, ...] | None] = []

    @property
    def used_bytes(self) -> int:
        return len(self._columns[0]) * self.row_bytes if self._columns else 0

    def keys(self, batched: Sequence[Tensor]) -> list[int]:
        """For each row, the sum of its words times random numbers of 64 bits."""
        words = [
            own.reshape(len(own), -1).contiguous().view(_WORDS.get(own.element_size(), torch.int32))
            for own in batched
        ]
        if not self._factors:
            draw = np.random.default_rng(0).integers
            self._factors = [on_device(draw(-(2**63), 2**63, w.shape[1]), w.device) for w in words]
        # Round floats end in zeros, which would leave the sum fewer bits.
        mixed = (w ^ (w >> 16) if w.dtype is torch.int32 else w for w in words)
        sums = [(w * factors).sum(1) for w, factors in zip(mixed, self._factors)]
        return sum(own.cpu() for own in sums).tolist()  # type: ignore[union-attr]

    def get(self, keys: Sequence[int]) -> Any:
        rows = np.array([self.places[key] for key in keys], np.int64)
        found = iter(
            laid_out(column.index_select(0, on_device(rows, column.device)), layout)
            for column, layout in zip(self._columns, self._layouts)
        )
        return with_leaves(
            self._template, (leaf and next(found) for leaf in leaves(self._template))
        )

    def put(self, keys: Sequence[int], result: Any, spare_bytes: float) -> bool:
        """Returns whether they fitted."""
        given, count = tensors(result), len(self.places)
        if self._template is None:
            self._template = with_leaves(
                result, (own is not None or None for own in leaves(result))
            )
            self._columns = [own.new_empty((0, *own.shape[1:])) for own in given]
            self._layouts = [None if own.is_contiguous() else own.dim_order() for own in given]
            self.row_bytes = sum(own[0].numel() * own.element_size() for own in given)
        if count + len(keys) > (room := len(self._columns[0])):
            more = int(min(max(room // 2, len(keys)), spare_bytes // max(self.row_bytes, 1)))
            if count + len(keys) > room + more:
                return False
            self._columns = [
                torch.cat([c, c.new_empty((more, *c.shape[1:]))]) for c in self._columns
            ]
        for column, own in zip(self._columns, given):
            column[count : count + len(keys)] = own
        self.places.update(zip(keys, range(count, count + len(keys))))
        return True


def laid_out(tensor: Tensor, layout: tuple[int, ...] | None) -> Tensor:
    """In the order in memory that the module gives, on which dropout's masks depend."""
    if layout is None:
        return tensor
    return torch.empty_permuted(
        tensor.shape, layout, dtype=tensor.dtype, device=tensor.device
    ).copy_(tensor)
