"""DataParallel around the whole loss, with each replica weighted by its samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainsweep.errors import Unsupported
from trainsweep.training.batches import is_text, leaves, map_leaves, to_device
from trainsweep.training.objective import Objective


def replica_devices(first: torch.device, replicas: int) -> list[int]:
    """The training's own card first. One card is used twice if there is no other."""
    count = torch.cuda.device_count()
    return [(first.index + number) % count for number in range(replicas)]


def split_batch(batch: Any, count: int, parts: int) -> list[tuple[Any, float]]:
    """Near-equal shards, each with its share of the samples."""

    def has_rows(leaf: Any) -> bool:
        return (is_text(leaf) or (isinstance(leaf, Tensor) and leaf.dim() > 0)) and len(
            leaf
        ) == count

    fields = [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.dim() > 0]
    if not fields or not all(map(has_rows, fields)):
        raise Unsupported(
            "DataParallel cannot split this batch. It needs tensors, inside tuples or dicts, that"
            " each have the samples as their first dimension."
        )

    def shard(begin: int, end: int) -> tuple[Any, float]:
        rows = map_leaves(batch, lambda leaf: leaf[begin:end] if has_rows(leaf) else leaf)
        return rows, (end - begin) / count

    return [shard(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


class Replicated(nn.DataParallel[Objective]):
    def __init__(self, objective: Objective, devices: list[int], batch_size: int) -> None:
        super().__init__(objective, device_ids=devices)
        self._batch_size = batch_size

    def scatter(
        self, inputs: tuple[Any, ...], kwargs: Any, device_ids: Sequence[int | torch.device]
    ) -> Any:
        batch, count = inputs
        parts = len(device_ids)
        if count < self._batch_size:  # BatchNorm cannot train on a shard of one sample
            parts = max(min(parts, count // 2), 1)
        shards = tuple(
            (to_device(shard, torch.device(device)), share)
            for (shard, share), device in zip(
                split_batch(batch, count, parts), device_ids, strict=False
            )
        )
        return shards, ({},) * len(shards)
