"""The common CIFAR-10 tutorial. The network is so small that the loader and Python hold it back."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import transforms

from trainsweep import Settings, Workload
from trainsweep.data.cifar import load_cifar
from trainsweep.data.images import PilImages, as_bytes


def network(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 1, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 1, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 32 * 32, 256),
        nn.ReLU(),
        nn.Linear(256, classes),
    )


def normalize(batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """ToTensor and Normalize(0.5, 0.5) for a whole batch of bytes."""
    return batch[0].div(127.5).sub_(1), batch[1]


def workload(data: Path | None = None) -> Workload:
    cifar = load_cifar(data)
    transform = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize((0.5,) * 3, (0.5,) * 3)]
    )
    return Workload(
        model=network(cifar.classes),
        dataset=PilImages(cifar.train, transform),
        raw_dataset=as_bytes(cifar.train),
        batch_transform=normalize,
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        optimizer=partial(torch.optim.Adam, lr=1e-3),
        baseline=Settings(batch_size=64, num_workers=4),
    )
