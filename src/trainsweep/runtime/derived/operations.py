"""Operations on a batch of images, shaped (count, channels, height, width).

None changes its input, makes a tensor on the host or waits for the device, so a CUDA graph can
record them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from trainsweep.runtime.batches import map_leaves, to_device

Operation = partial[Tensor]
"""A function of this file, with everything but the images given by keyword."""

Place = tuple[Any, ...]
"""The keys and indices that lead to a field of a sample, or of a batch."""


@dataclass(frozen=True)
class BatchTransform:
    """Applies the operations to the images of a collated batch, and leaves its other fields."""

    operations: Sequence[Operation]
    places: Sequence[Place]
    """Where the images are. A sample may hold its image twice, as an autoencoder's does."""

    def __call__(self, batch: Any) -> Any:
        fields = [reduce(getitem, place, batch) for place in self.places]
        images = fields[0]
        for operation in self.operations:
            images = operation(images)
        return map_leaves(batch, lambda leaf: images if any(leaf is f for f in fields) else leaf)

    def to(self, device: torch.device) -> BatchTransform:
        """The same transform, for batches on that device."""
        moved = [partial(o.func, **to_device(o.keywords, device)) for o in self.operations]
        return replace(self, operations=moved)


def pad_with_fill(images: Tensor, *, sides: Sequence[int], fill: Tensor) -> Tensor:
    """Pad by (left, top, right, bottom) pixels. `fill` is one pixel, shaped (channels, 1, 1)."""
    left, top, right, bottom = sides
    count, _, height, width = images.shape
    padded = fill.expand(count, -1, top + height + bottom, left + width + right).contiguous()
    padded[:, :, top : top + height, left : left + width] = images
    return padded


def select(images: Tensor, *, rows: Tensor, columns: Tensor) -> Tensor:
    """Take these rows and columns, in this order: a fixed crop, or padding that repeats pixels."""
    return images[:, :, rows[:, None], columns]


def random_crop(images: Tensor, *, height: int, width: int) -> Tensor:
    """Copy each crop row by row, which on a CPU is several times as fast as pixel by pixel."""
    (count, channels, full_height, full_width), device = images.shape, images.device
    top = torch.randint(full_height - height + 1, (count, 1, 1), device=device)
    left = torch.randint(full_width - width + 1, (count, 1, 1), device=device)
    rows = torch.arange(0, images.numel(), full_width, device=device).view(count, channels, -1)
    starts = rows[:, :, :height] + left.add_(top, alpha=full_width)
    runs = images.flatten().unfold(0, width, 1)
    return runs.index_select(0, starts.flatten()).view(count, channels, height, width)


def random_flip(images: Tensor, *, dim: int, chance: float) -> Tensor:
    count, device = len(images), images.device
    flipped = torch.rand(count, device=device) < chance
    # On a CPU, copying whole images is several times as fast as torch.where.
    both = torch.cat([images, images.flip(dim)])
    return both.index_select(0, torch.arange(count, device=device).add_(flipped, alpha=count))


def bytes_to_fractions(images: Tensor, *, dtype: torch.dtype) -> Tensor:
    return images.to(dtype).div_(255)


def normalize(images: Tensor, *, mean: Tensor, std: Tensor) -> Tensor:
    return images.sub(mean).div_(std)
