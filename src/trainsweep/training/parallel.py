"""DataParallel around the whole loss, with each replica weighted by its share of the batch."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import is_text, map_leaves, tensors, to_device
from trainsweep.runtime.randomness import generators_kept
from trainsweep.training.objective import Objective
from trainsweep.training.preparation import has_lazy_modules
from trainsweep.training.replica import ReplicaMode
from trainsweep.training.snapshot import Snapshot
from trainsweep.training.weighting import weight_of


def replica_devices(first: torch.device, replicas: int) -> list[int]:
    """The training's own GPU first. One GPU is used twice if there is no other."""
    count = torch.cuda.device_count()
    return [(first.index + number) % count for number in range(replicas)]


def split_batch(batch: Any, count: int, parts: int) -> list[tuple[Any, float]]:
    """Near-equal shards, each with its share of the samples."""

    def has_rows(leaf: Any) -> bool:
        sized = is_text(leaf) or (isinstance(leaf, Tensor) and leaf.dim() > 0)
        return sized and len(leaf) == count

    fields = [tensor for tensor in tensors(batch) if tensor.dim() > 0]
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
    """Called with a batch and its size. Returns parts that sum to the batch's mean loss."""

    def __init__(
        self,
        objective: Objective,
        devices: list[int],
        batch_size: int,
        loss_weight: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(objective, device_ids=devices)
        self._batch_size, self._loss_weight = batch_size, loss_weight
        self._lazy = has_lazy_modules(objective)
        self._needs_mode: bool | None = None
        """`ReplicaMode` slows every operation, so it stays only if the first pass needs it."""

    def forward(self, batch: Any, count: int) -> Any:
        if not self._lazy:
            return super().forward(batch, count)
        self._lazy, loss = False, self.module(batch)  # replicas need the weights' shapes
        if has_lazy_modules(self.module):
            raise Unsupported("DataParallel cannot copy a lazy module that never runs. Remove it.")
        return loss

    def replicate(self, module: Objective, device_ids: Sequence[int | torch.device]) -> Any:
        """Replicas whose `parameters()` gives their copies of the weights. torch's gives none."""
        replicas = super().replicate(module, device_ids)
        for part in (part for replica in replicas for part in replica.modules()):
            if not isinstance(part, torch.jit.ScriptModule):
                for name in vars(part)["_former_parameters"]:
                    part._parameters[name] = vars(part).pop(name)
        return replicas

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> Any:
        modes = []
        first_replica = replicas[0]
        before = Snapshot(first_replica.model) if self._needs_mode is None else None
        if self._needs_mode is not False:
            queues = [[SimpleQueue[Tensor | None]() for _ in replicas] for _ in replicas]
            modes = [ReplicaMode(number, queues) for number in range(len(replicas))]
            replicas = [partial(m.run, replica) for m, replica in zip(modes, replicas, strict=True)]
        try:
            losses = super().parallel_apply(replicas, inputs, kwargs)
        except RuntimeError as error:
            if len(set(re.findall(r"cuda:\d+", str(error).strip().rpartition("\n")[2]))) < 2:
                raise
            raise Unsupported(
                "The loss uses a tensor on the first GPU that DataParallel does not copy to the"
                " others. Make it a buffer of the model, and use the model that loss is given."
            ) from error
        if self._needs_mode is None and len(modes) > 1:
            self._needs_mode = any(mode.was_needed for mode in modes)
            first, second = modes[0].versions, modes[1].versions
            if any(tensor in second and tensor._version != was for tensor, was in first.items()):
                raise Unsupported(
                    "The loss changes a tensor that all of DataParallel's replicas share. Make it"
                    " a buffer of the model, and use the model that loss is given."
                )
        if before is not None and len(modes) > 1 and before.changed():
            self._require_settled(first_replica, inputs[0])
        return losses

    def _require_settled(self, replica: Objective, inputs: Sequence[Any]) -> None:
        """Refuse state that a second pass changes again. A cache, which it does not, is fine."""
        snapshot = Snapshot(replica.model)
        buffers = [(buffer, buffer.clone()) for buffer in self.module.buffers()]
        with generators_kept(self.src_device_obj):
            replica(*inputs)
        for buffer, values in buffers:
            buffer.data.copy_(values)
        if name := snapshot.changed():
            raise Unsupported(
                f"DataParallel would lose each step's change to {name}, which a replica makes to"
                " its own copy. Keep it in a buffer of the model, and change that in place."
            )

    def scatter(
        self, inputs: tuple[Any, ...], kwargs: Any, device_ids: Sequence[int | torch.device]
    ) -> Any:
        batch, count = inputs
        parts = len(device_ids)
        if count < self._batch_size:  # BatchNorm cannot train on a shard of one sample
            parts = max(min(parts, count // 2), 1)
        placed = zip(self._weighted(split_batch(batch, count, parts)), device_ids, strict=False)
        shards = tuple((to_device(rows, torch.device(d)), share) for (rows, share), d in placed)
        return shards, ({},) * len(shards)

    def _weighted(self, shards: list[tuple[Any, float]]) -> list[tuple[Any, float]]:
        """The shards with their shares of `loss_weight`. One that has none is left out."""
        if self._loss_weight is None:
            return shards
        each = [weight_of(self._loss_weight, shard, self.src_device_obj) for shard, _ in shards]
        weights = torch.stack(each).tolist()
        pairs = zip(shards, weights, strict=True)
        return [(shard, weight / sum(weights)) for (shard, _), weight in pairs if weight] or shards
