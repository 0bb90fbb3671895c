"""Run by torchrun: trains with each of `CASES`, and saves the weights and reductions."""

import sys

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.support.workloads import images
from trainsweep import Settings, Trainer

# The data set's size, and the settings. 97 leaves a last batch of one, and 107 an uneven one.
CASES = [
    (107, {"batch_size": 16}),
    (97, {"batch_size": 16}),
    (107, {"batch_size": 15, "accumulation_steps": 3}),
    (107, {"batch_size": 16, "accumulation_steps": 4, "num_workers": 1}),
    (99, {"batch_size": 4, "data_on": "device", "transform_on": "device"}),
    (107, {"batch_size": 16, "amp": "bf16", "data_on": "device"}),
]


def trained(size, settings):
    trainer = Trainer(images(size), Settings(**settings), device="cpu", seed=0)
    reductions = []
    if ranks := trainer._loop.learner._ranks:
        ranks.register_comm_hook(
            None, lambda _, bucket: reductions.append(1) or allreduce_hook(None, bucket)
        )
    for _ in range(2):
        for batch in trainer.batches():
            trainer.step(batch)
    return trainer.model.state_dict(), len(reductions)


if __name__ == "__main__":
    found = [trained(size, settings | {"parallel": "ddp"}) for size, settings in CASES]
    torch.save(found, f"{sys.argv[1]}/{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
