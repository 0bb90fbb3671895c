"""The common CIFAR-10 tutorial. The network is so small that the loader and Python hold it back."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import transforms

from trainsweep import Settings, Workload
from trainsweep.inputs import load_cifar10, positive_int


def network(classes: int = 10, depth: int = 2, width: int = 1) -> nn.Module:
    """Build a network of `depth` convolutions, with `width` times the tutorial's channels."""
    layers: list[nn.Module] = []
    channels = 3
    for out in [16 * width] + [32 * width] * (depth - 1):
        layers += [nn.Conv2d(channels, out, 3, 1, 1), nn.ReLU()]
        channels = out
    head = [nn.Flatten(), nn.Linear(channels * 32 * 32, 256), nn.ReLU(), nn.Linear(256, classes)]
    return nn.Sequential(*layers, *head)


def normalize(batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Apply ToTensor and Normalize(0.5, 0.5) to a whole uint8 batch."""
    return batch[0].div(127.5).sub_(1), batch[1]


def cross_entropy(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def accuracy(model: nn.Module, batches: Iterable[Sequence[Tensor]]) -> float:
    right = torch.cat([model(images).argmax(1) == labels for images, labels in batches])
    return int(right.sum()) / len(right)


def workload(data: Path | None = None, depth: int = 2, width: int = 1) -> Workload:
    depth, width = positive_int(depth, "args.depth"), positive_int(width, "args.width")
    plain = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize((0.5,) * 3, (0.5,) * 3)]
    )
    cifar = load_cifar10(data, plain, plain)
    return Workload(
        model=network(cifar.classes, depth, width),
        dataset=cifar.dataset,
        raw_dataset=cifar.raw_dataset,
        batch_transform=normalize,
        loss=cross_entropy,
        optimizer=partial(torch.optim.Adam, lr=1e-3),
        validation=cifar.validation,
        score=None if cifar.validation is None else accuracy,
        baseline=Settings(batch_size=64, num_workers=4),
    )
