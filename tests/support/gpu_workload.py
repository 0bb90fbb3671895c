"""A user's small workload for whole commands on a GPU. Its arguments plant costs and faults."""

import time
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, TensorDataset

from trainsweep import Settings, Workload

MIB = 2**20
KEPT = []


class Images(Dataset):
    def __init__(self, pixels, labels, seconds):
        self.pixels, self.labels, self.seconds = pixels, labels, seconds

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.pixels[index] / 255, self.labels[index]


def accuracy(model, batches):
    return torch.cat([model(x).argmax(1) == y for x, y in batches]).float().mean()


def workload(
    device,
    size=264,
    sample_seconds=0,
    step_seconds=0,
    mib_per_sample=0,
    mib_limit=0,
    leak_bytes=0,
):
    """The class is the brightest channel. Replays of a graph do not pay `step_seconds`."""
    if mib_limit:  # so that any GPU, real or simulated, is this small
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(mib_limit * MIB / total, device)
    labels = torch.arange(size) % 3
    noise = torch.randint(128, (size, 3, 6, 6), generator=torch.Generator().manual_seed(0))
    pixels = (noise + 127 * torch.eye(3)[labels, :, None, None]).byte()
    ballast = []

    def loss(model, batch):
        x, y = batch
        if step_seconds:
            time.sleep(step_seconds)
        if mib_per_sample and not ballast:  # kept, since a freed block would fragment
            ballast.append(x.new_empty(len(x) * mib_per_sample * MIB, dtype=torch.uint8))
        if leak_bytes:
            KEPT.append(x.new_empty(leak_bytes, dtype=torch.uint8))
        return cross_entropy(model(x), y)

    return Workload(
        model=nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)),
        dataset=Images(pixels, labels, sample_seconds),
        raw_dataset=TensorDataset(pixels, labels),
        batch_transform=lambda batch: (batch[0] / 255, batch[1]),
        validation=Images(pixels, labels, 0),
        score=accuracy,
        loss=loss,
        optimizer=partial(torch.optim.SGD, lr=0.05, momentum=0.9),
        baseline=Settings(batch_size=16),
    )
