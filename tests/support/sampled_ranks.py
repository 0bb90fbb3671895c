"""Run by torchrun: samplers, masked losses and sparse gradients train as in one process."""

import pytest
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from tests.support.masked import masked, plain_weights
from tests.support.workloads import assert_same, images, train, weights
from trainsweep.errors import Unsupported

if __name__ == "__main__":
    for split in ({"batch_size": 8}, {"batch_size": 4, "accumulation_steps": 2}):
        for sparse in (False, True):
            assert_same(weights(masked(sparse), parallel="ddp", **split), plain_weights(masked()))
    for fields in (
        {"sampler": WeightedRandomSampler(torch.arange(100.0), 75)},
        {"batch_sampler": lambda size: torch.randperm(100).split([size, 3, 50 - size, 47])},
    ):
        for data_on in ("cpu", "device"):
            both = weights(images(**fields), parallel="ddp", data_on=data_on, accumulation_steps=3)
            assert_same(both, weights(images(**fields), accumulation_steps=3))
    with pytest.raises(Unsupported, match="without DistributedSampler"):
        train(images(sampler=DistributedSampler(range(100))), parallel="ddp")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
