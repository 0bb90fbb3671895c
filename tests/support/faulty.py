"""A user's workload that goes wrong in the way that `fault` names."""

import ctypes
import multiprocessing
import os
import resource
import signal
import sys
import time
from functools import partial

import torch

from trainsweep import Settings, Workload

KEPT = []


class Numbers(torch.utils.data.Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 256

    def __getitem__(self, index):
        if self.fault == "worker_raises":
            raise KeyError("no such sample")
        if self.fault == "worker_dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "worker_lacks_shared_memory":  # a limit on this process stands in for it
            resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
        return torch.full((4,), index / 256)


def workload(fault="none", start_method=None):
    if start_method:
        multiprocessing.set_start_method(start_method, force=True)
    if os.environ.get("RANK") == "0":  # under ddp, only the other ranks go wrong
        fault = "none"

    def loss(model, batch):
        if fault == "raises":
            raise ValueError(f"cannot read {os.path.abspath('secret/place/file.txt')}")  # noqa: PTH100
        if fault == "segfaults":
            ctypes.string_at(0)
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "exits":
            sys.exit(3)
        if fault == "hangs":
            time.sleep(600)
        if fault == "floods":
            print("x" * 100_000)
        if fault == "too_large":
            torch.empty(2**50, device=batch.device)
        if fault == "leaks":
            KEPT.append(torch.ones(2**17))
        if fault == "fits_37" and len(batch) > 37:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        errors = model(batch).square()
        return {"nan": errors.mean() * torch.nan, "vector": errors}.get(fault, errors.mean())

    return Workload(
        model=torch.nn.Linear(4, 1),
        dataset=Numbers(fault),
        loss=loss,
        optimizer=partial(torch.optim.SGD, lr=0 if fault == "frozen" else 1e-3),
        baseline=Settings(batch_size=32),
    )
