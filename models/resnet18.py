"""ResNet-18 for CIFAR-10, with random crop and flip. Its many small kernels are the limit."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn
from torchvision import transforms

from trainsweep import Settings, Workload
from trainsweep.data.cifar import load_cifar
from trainsweep.data.classification import accuracy, cross_entropy
from trainsweep.data.images import SIDE, PilImages, as_bytes

PADDING = 4


def network(classes: int = 10) -> nn.Module:
    """With a 3 × 3 stem and no max-pool: the stock stem would shrink these images to 8 × 8."""
    model: nn.Module = torchvision.models.resnet18(num_classes=classes)
    model.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
    model.maxpool = nn.Identity()
    return model


def augment(batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each sample's own crop and flip, as one lookup in the padded images, then normalisation."""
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


def workload(data: Path | None = None) -> Workload:
    cifar = load_cifar(data)
    plain = [transforms.ToTensor(), transforms.Normalize((0.5,) * 3, (0.5,) * 3)]
    random = [transforms.RandomCrop(SIDE, PADDING), transforms.RandomHorizontalFlip()]
    return Workload(
        model=network(cifar.classes),
        dataset=PilImages(cifar.train, transforms.Compose(random + plain)),
        raw_dataset=as_bytes(cifar.train),
        batch_transform=augment,
        loss=cross_entropy,
        optimizer=partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=5e-4),
        validation=PilImages(cifar.test, transforms.Compose(plain)) if cifar.test else None,
        score=accuracy if cifar.test else None,
        baseline=Settings(batch_size=64, num_workers=4),
    )
