"""One replica's forward pass, for a loss that was written for one GPU and a whole batch."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trainsweep.runtime.batches import map_leaves


class ReplicaMode(TorchFunctionMode):
    """Copies tensors from other GPUs, and takes cross-entropy's mean over the whole batch.

    That mean divides by the targets' total weight, which a shard's share of the samples misses.
    `queues[i][j]` carries that weight from replica j to replica i.
    """

    def __init__(self, number: int, queues: list[list[SimpleQueue[Tensor | None]]]) -> None:
        super().__init__()
        self.versions = WeakIdKeyDictionary()
        """Each tensor that was used, with its count of in-place changes at the time."""
        self._copies: dict[Tensor, Tensor] = {}
        self._uneven: list[Tensor] = []
        self._inbox, self._outboxes = queues[number], [inbox[number] for inbox in queues]

    @property
    def was_needed(self) -> bool:
        return bool(self._copies) or any(self._uneven)

    def run(self, replica: nn.Module, batch: Any, share: float) -> Any:
        self._gpu, self._share = torch.cuda.current_device(), share
        try:
            with self:
                return replica(batch, share)
        finally:
            for queue in self._outboxes:  # so that no other replica waits for this one
                queue.put(None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_leaves((args, kwargs or {}), self._on_own_gpu)
        is_mean = func in (cross_entropy, nll_loss) and kwargs["reduction"] == "mean"
        if not is_mean or args[1].is_floating_point() or kwargs["size_average"] is not None:
            return func(*args, **kwargs)
        weights = counted = args[1] != kwargs["ignore_index"]
        if kwargs["weight"] is not None:
            weights = kwargs["weight"][args[1].long() * counted] * counted
        self._uneven.append((weights != 1).any())
        total = self._total(weights.sum(dtype=torch.float32))
        summed = func(*args, **kwargs | {"reduction": "sum"})
        # A checkpoint is recomputed without this mode, so it must not see what the division saves.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return summed / (total * self._share)

    def _on_own_gpu(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if not leaf.is_inference():
            self.versions.setdefault(leaf, leaf._version)
        if leaf.is_cuda and leaf.device.index != self._gpu and leaf not in self._copies:
            with torch.enable_grad():  # a later use may want the gradient
                self._copies[leaf] = leaf.to(self._gpu)
        return self._copies.get(leaf, leaf)

    def _total(self, own: Tensor) -> Any:
        for queue in self._outboxes:
            queue.put(own)
        parts = [queue.get() for queue in self._inbox]
        self._inbox = [q for q, part in zip(self._inbox, parts, strict=True) if part is not None]
        return sum(part.to(own.device) for part in parts if part is not None)
