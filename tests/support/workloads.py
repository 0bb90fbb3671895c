"""Small workloads, and ways to train and compare them."""

import sys
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, TensorDataset

from trainsweep import Settings, Trainer, Workload, suite
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.training.loading import find_function


class Scaled(Dataset):
    def __init__(self, pixels, labels):
        self.pixels, self.labels = pixels, labels.tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.pixels[index] / 255, self.labels[index]


def classify(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def images(size=100, middle=nn.ReLU, **fields):
    """The same weights and data on every call."""
    torch.manual_seed(0)
    pixels = torch.randint(0, 256, (size, 3, 6, 6), dtype=torch.uint8)
    labels = torch.randint(0, 4, (size,))
    workload = Workload(
        model=nn.Sequential(nn.Conv2d(3, 4, 3), middle(), nn.Flatten(), nn.Linear(64, 4)),
        dataset=Scaled(pixels, labels),
        raw_dataset=TensorDataset(pixels, labels),
        batch_transform=lambda batch: (batch[0] / 255, batch[1]),
        loss=classify,
        optimizer=partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    )
    if "dataset" in fields:
        fields = {"raw_dataset": None, "batch_transform": None} | fields
    return replace(workload, **fields)


def train(workload, device="cpu", epochs=2, **settings):
    """Returns the trainer and every step's loss."""
    trainer = Trainer(workload, Settings(**{"batch_size": 16} | settings), device=device, seed=0)
    torch.manual_seed(1)
    losses = [trainer.step(batch) for _ in range(epochs) for batch in trainer.batches()]
    return trainer, torch.stack(losses).float().cpu()


def weights(workload, device="cpu", **settings):
    model = train(workload, device, **settings)[0].model
    return torch.cat([value.flatten().float().cpu() for value in model.state_dict().values()])


def assert_same(first, second, tolerance=1e-5):
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def built_in(name):
    """The module of a built-in workload."""
    return sys.modules[find_function(WorkloadRef(str(suite.workloads()[name]))).__module__]
