"""ResNet-50 at 224 pixels, from JPEG files. Decoding them on the CPU starves the card."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torchvision
from torch import Tensor
from torchvision import transforms

from trainsweep import Settings, Workload
from trainsweep.data.classification import accuracy, cross_entropy
from trainsweep.data.jpeg import collate_photos
from trainsweep.data.photos import DecodedPhotos, EncodedPhotos, load_photos

SIDE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def workload(device: torch.device, data: Path | None = None) -> Workload:
    train, test = load_photos(data)
    plain = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    random = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    centred = [transforms.Resize(256), transforms.CenterCrop(SIDE)]
    mean, std = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (MEAN, STD))

    def normalize(batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The batch decoded, cropped and flipped itself on its way to the device."""
        return (batch[0] - mean).div_(std), batch[1]

    classes = max(1000, 1 + max(label for _, label in train.files))
    return Workload(
        model=torchvision.models.resnet50(num_classes=classes),
        dataset=DecodedPhotos(train, transforms.Compose(random + plain)),
        raw_dataset=EncodedPhotos(train),
        batch_transform=normalize,
        collate=partial(collate_photos, side=SIDE),
        loss=cross_entropy,
        optimizer=partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=1e-4),
        validation=DecodedPhotos(test, transforms.Compose(centred + plain)) if test else None,
        score=accuracy if test else None,
        # 256 images would take a CPU most of a minute for each step, and over 20 GB.
        baseline=Settings(batch_size=256 if device.type == "cuda" else 8, num_workers=4),
    )
