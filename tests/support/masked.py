"""A loss that is a mean over unmasked tokens, and a plain loop to compare with."""

from functools import partial

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from trainsweep import Workload


def by_hand(model, batch):
    """NaN, with NaN gradients, where every token is masked."""
    each = cross_entropy(model(batch[0]).transpose(1, 2), batch[1].clamp(min=0), reduction="none")
    return (each * (batch[1] >= 0)).sum() / (batch[1] >= 0).sum()


def masked(sparse=False, **fields):
    """Samples 8 to 11 have no token that counts."""
    torch.manual_seed(0)
    tokens, labels = torch.randint(8, (2, 43, 6))
    labels[torch.rand(43) < 0.6, 1:] = -100
    labels[8:12] = -100
    usual = {
        "model": torch.nn.Embedding(8, 8, sparse=sparse),
        "dataset": TensorDataset(tokens, labels),
        "loss": by_hand,
        "loss_weight": lambda batch: (batch[1] >= 0).sum(),
        "optimizer": partial(torch.optim.SGD, lr=1.0),
        "shuffle": False,
    }
    return Workload(**usual | fields)


def plain_weights(workload, batch_size=8, epochs=2):
    optimizer = workload.optimizer(workload.model.parameters())
    for _ in range(epochs):
        for batch in DataLoader(workload.dataset, batch_size):
            optimizer.zero_grad()
            workload.loss(workload.model, batch).backward()
            optimizer.step()
    return workload.model.weight.detach().flatten()
