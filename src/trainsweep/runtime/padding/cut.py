"""The columns of a batch that are kept, and cutting a model's arguments to them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainsweep.runtime.batches import map_leaves


@dataclass(frozen=True)
class Cut:
    rows: int
    width: int
    start: int
    end: int

    @property
    def share(self) -> float:
        return 1 - (self.end - self.start) / self.width

    def dimensions(self, leaf: Any) -> tuple[int, ...]:
        """Those in which it has the batch's columns. A mask for the attention may have two."""
        shape = tuple(leaf.shape) if isinstance(leaf, Tensor) else ()
        if shape[:2] in ((self.rows, self.width), (1, self.width)):  # position ids have one row
            return (1, 2) if shape[2:] == (self.width,) and not leaf.is_floating_point() else (1,)
        if shape[:2] == (self.width, self.rows):
            return (0,)
        if shape == (self.width, self.width) or (shape[1:2] == (1,) and shape[-1] == self.width):
            return tuple(n for n in (len(shape) - 2, len(shape) - 1) if shape[n] == self.width)
        return ()

    def of(self, inputs: Any) -> Any:
        def cut(leaf: Any) -> Any:
            for dimension in self.dimensions(leaf):
                leaf = leaf.narrow(dimension, self.start, self.end - self.start).contiguous()
            return leaf

        return map_leaves(inputs, cut)

    def rest_of(self, tensor: Tensor, dimension: int) -> Tensor:
        after = tensor.narrow(dimension, self.end, self.width - self.end)
        return torch.cat([tensor.narrow(dimension, 0, self.start), after], dimension)
