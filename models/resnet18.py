"""ResNet-18 for CIFAR-10, with random crop and flip. Its many small kernels are the limit."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn
from torchvision import transforms

from trainsweep import Settings, Workload
from trainsweep.inputs import load_cifar10

SIDE = 32
PADDING = 4


def network(classes: int = 10) -> nn.Module:
    """ResNet-18 with a 3 × 3 stem and no max-pool: the stock stem would leave 8 × 8 pixels."""
    model: nn.Module = torchvision.models.resnet18(num_classes=classes)
    model.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
    model.maxpool = nn.Identity()
    return model


def augment(batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Crop and flip each sample at random, in one indexing operation, then normalise."""
    images, labels = batch
    count, device = len(images), images.device
    steps = torch.arange(SIDE, device=device)
    top, left = torch.randint(2 * PADDING + 1, (2, count, 1, 1, 1), device=device)
    flipped = torch.rand(count, 1, 1, 1, device=device) < 0.5
    crops = nn.functional.pad(images, [PADDING] * 4)[
        torch.arange(count, device=device).view(-1, 1, 1, 1),
        steps[:3].view(3, 1, 1),
        top + steps.view(-1, 1),
        left + torch.where(flipped, SIDE - 1 - steps, steps),
    ]
    return crops.contiguous().div(127.5).sub_(1), labels


def cross_entropy(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def accuracy(model: nn.Module, batches: Iterable[Sequence[Tensor]]) -> float:
    right = torch.cat([model(images).argmax(1) == labels for images, labels in batches])
    return int(right.sum()) / len(right)


def workload(data: Path | None = None) -> Workload:
    plain = [transforms.ToTensor(), transforms.Normalize((0.5,) * 3, (0.5,) * 3)]
    random = [transforms.RandomCrop(SIDE, PADDING), transforms.RandomHorizontalFlip()]
    cifar = load_cifar10(data, transforms.Compose(random + plain), transforms.Compose(plain))
    return Workload(
        model=network(cifar.classes),
        dataset=cifar.dataset,
        raw_dataset=cifar.raw_dataset,
        batch_transform=augment,
        loss=cross_entropy,
        optimizer=partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=5e-4),
        validation=cifar.validation,
        score=None if cifar.validation is None else accuracy,
        baseline=Settings(batch_size=64, num_workers=4),
    )
