"""The ranks that train together under DistributedDataParallel. A lone process is a group of one."""

import atexit
import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from trainsweep.errors import Unsupported
from trainsweep.plan.settings import Settings
from trainsweep.plan.support import Hardware
from trainsweep.training.preparation import find_device, hardware_of

T = TypeVar("T")


class Group:
    def __init__(self, rank: int = 0, size: int = 1, on_host: Any = None) -> None:
        self.rank, self.size = rank, size
        self._on_host = on_host

    def gather(self, value: T) -> list[T]:
        """Every rank's value. It goes through gloo, and so never waits for a GPU."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, group=self._on_host)
        return values

    def leave(self) -> None:
        if self._on_host is not None:
            self.gather(None)
            distributed.destroy_process_group()

    def wait_until_first_is_gone(self) -> None:
        """Block until the first rank has ended, by waiting for a message that it never sends."""
        with contextlib.suppress(RuntimeError):
            distributed.recv(torch.zeros(1), src=0, group=self._on_host)

    def mean(self, value: float) -> float:
        return sum(self.gather(value)) / self.size

    def average(self, gradients: Sequence[Tensor]) -> None:
        """Average the gradients over the ranks, in place, and the dense ones in one reduction."""
        for gradient in gradients:
            if gradient.is_sparse:
                distributed.all_reduce(gradient.div_(self.size))
        if not (gradients := [gradient for gradient in gradients if not gradient.is_sparse]):
            return
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        distributed.all_reduce(flat.div_(self.size))
        parts = flat.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape))

    def shard(self, count: int) -> range:
        """This rank's samples, of a batch of `count`.

        If that is under two each, every rank takes them all: none then sits out the reduction, or
        hands BatchNorm a lone sample.
        """
        if count < 2 * self.size:
            return range(count)
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def weight(self, count: int) -> float:
        """The factor for this rank's mean loss that makes the mean over ranks the batch's mean."""
        return 1.0 if count < 2 * self.size else len(self.shard(count)) * self.size / count


def under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def hardware_of_ranks(device: torch.device) -> Hardware:
    """This machine's hardware, with the number of nodes that torchrun has joined."""
    ranks = int(os.environ["WORLD_SIZE"]) if under_torchrun() else 1
    nodes = max(ranks // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    return replace(hardware_of(device), nodes=nodes)


def rank_device(wanted: str | torch.device | None) -> torch.device:
    """This rank's GPU, made current. A node's ranks take its GPUs in turn, from `cuda:N` or 0."""
    device = find_device(wanted)
    if device.type == "cpu" or not under_torchrun():
        return device
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if ranks > gpus:
        raise Unsupported(f"There are {ranks} ranks on this machine, and {gpus} GPUs.")
    first = device.index if ":" in str(wanted) else 0  # not the current one, which this changes
    own = torch.device("cuda", (first + int(os.environ["LOCAL_RANK"])) % gpus)
    torch.cuda.set_device(own)
    return own


def join(settings: Settings, device: torch.device) -> Group:
    if settings.parallel != "ddp":
        return Group()
    if not distributed.is_initialized():
        if not under_torchrun():
            raise Unsupported('parallel = "ddp" needs its ranks. Start the script with torchrun.')
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=timedelta(minutes=30))
        atexit.register(_destroy_group)
    atexit.unregister(_let_threads_finish)  # once, however many trainings the program has
    atexit.register(_let_threads_finish)
    size = distributed.get_world_size()
    if settings.devices not in ("all", size):
        raise Unsupported(f"devices = {settings.devices}, but torchrun started {size} ranks.")
    if isinstance(batch := settings.batch_size, int) and batch < 2 * size > 2:
        raise Unsupported(f"A batch of {batch} gives {size} ranks under 2 samples each.")
    return Group(distributed.get_rank(), size, distributed.new_group(backend="gloo"))


def _destroy_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _let_threads_finish() -> None:
    """Release the GIL, which gloo's and autograd's threads need to free their last job.

    A thread that still waits for it when Python ends aborts the program. Neither can be joined:
    autograd's never end, and gloo's outlive their group while the model refers to it.
    """
    time.sleep(0.25)
