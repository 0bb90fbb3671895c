"""The common CIFAR-10 tutorial. The network is so small that the loader and Python hold it back."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import transforms

from trainsweep import Settings, Workload
from trainsweep.data.cifar import load_cifar
from trainsweep.data.classification import accuracy, cross_entropy
from trainsweep.data.images import PilImages, as_bytes
from trainsweep.plan.axes import checked, whole_number


def network(classes: int = 10, depth: int = 2, width: int = 1) -> nn.Module:
    """`depth` convolutions, with `width` times the tutorial's channels."""
    layers: list[nn.Module] = []
    channels = 3
    for out in [16 * width] + [32 * width] * (depth - 1):
        layers += [nn.Conv2d(channels, out, 3, 1, 1), nn.ReLU()]
        channels = out
    head = [nn.Flatten(), nn.Linear(channels * 32 * 32, 256), nn.ReLU(), nn.Linear(256, classes)]
    return nn.Sequential(*layers, *head)


def normalize(batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """ToTensor and Normalize(0.5, 0.5) for a whole batch of bytes."""
    return batch[0].div(127.5).sub_(1), batch[1]


def workload(data: Path | None = None, depth: int = 2, width: int = 1) -> Workload:
    depth = checked(whole_number(1), depth, "args.depth")
    width = checked(whole_number(1), width, "args.width")
    cifar = load_cifar(data)
    transform = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize((0.5,) * 3, (0.5,) * 3)]
    )
    return Workload(
        model=network(cifar.classes, depth, width),
        dataset=PilImages(cifar.train, transform),
        raw_dataset=as_bytes(cifar.train),
        batch_transform=normalize,
        loss=cross_entropy,
        optimizer=partial(torch.optim.Adam, lr=1e-3),
        validation=PilImages(cifar.test, transform) if cifar.test else None,
        score=accuracy if cifar.test else None,
        baseline=Settings(batch_size=64, num_workers=4),
    )
