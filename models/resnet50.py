"""ResNet-50 at 224 pixels, from JPEG files. Decoding them on the CPU starves the GPU."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn
from torchvision import transforms

from trainsweep import Settings, Workload
from trainsweep.inputs import load_image_folder

SIDE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def cross_entropy(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def accuracy(model: nn.Module, batches: Iterable[Sequence[Tensor]]) -> float:
    right = torch.cat([model(images).argmax(1) == labels for images, labels in batches])
    return int(right.sum()) / len(right)


def workload(device: torch.device, data: Path | None = None) -> Workload:
    plain = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    random = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    centred = [transforms.Resize(256), transforms.CenterCrop(SIDE)]
    photos = load_image_folder(
        data, transforms.Compose(random + plain), transforms.Compose(centred + plain), side=SIDE
    )
    mean, std = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (MEAN, STD))

    def normalize(batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Normalise a batch. Moving it to the device already decoded, cropped and flipped it."""
        return (batch[0] - mean).div_(std), batch[1]

    return Workload(
        model=torchvision.models.resnet50(num_classes=max(1000, photos.classes)),
        dataset=photos.dataset,
        raw_dataset=photos.raw_dataset,
        batch_transform=normalize,
        collate=photos.collate,
        loss=cross_entropy,
        optimizer=partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=1e-4),
        validation=photos.validation,
        score=None if photos.validation is None else accuracy,
        # 256 images would take a CPU most of a minute for each step, and over 20 GB.
        baseline=Settings(batch_size=256 if device.type == "cuda" else 8, num_workers=4),
    )
