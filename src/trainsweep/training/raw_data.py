"""Gives a workload the raw data set and batch transform that it does not have."""

from dataclasses import replace

import torch
from torch.utils.data import default_collate

from trainsweep.runtime.datasets import epoch_followers
from trainsweep.runtime.derived.derive import derive
from trainsweep.runtime.derived.refusal import refuse
from trainsweep.training.workload import Workload


def with_raw_data(workload: Workload, device: torch.device) -> Workload:
    """The workload with `raw_dataset` and `batch_transform`: its own, or else derived ones."""
    if workload.raw_dataset is not None:
        return workload
    if workload.collate not in (None, default_collate):
        refuse("collate would get the images before their transforms", "Leave collate out")
    if workload.worker_init_fn or epoch_followers(workload.dataset):
        refuse("set_epoch and worker_init_fn would not reach the data set's copy", "Leave them out")
    raw, transform = derive(workload.dataset, device)
    return replace(workload, raw_dataset=raw, batch_transform=transform)


def has_raw_data(workload: Workload) -> bool:
    """Whether `transform_on = "device"` can run this workload."""
    try:
        with_raw_data(workload, torch.device("cpu"))
    except Exception:  # a data set that cannot be read is for the trials to report
        return False
    return True
