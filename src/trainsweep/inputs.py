"""Public: the data and the argument check of the built-in workloads. See `docs/workloads.md`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from trainsweep.data import cifar, images, photos
from trainsweep.data.text import load_text
from trainsweep.plan.axes import checked, whole_number

__all__ = ["load_cifar10", "load_image_folder", "load_text", "positive_int"]

_Transform = Callable[[Any], Any]


@dataclass(frozen=True)
class _ImageData:
    """The values for the `Workload` fields of the same names, and the number of classes."""

    dataset: Dataset[Any]
    raw_dataset: Dataset[Any]
    validation: Dataset[Any] | None
    classes: int
    collate: Callable[[list[Any]], Any] | None = None


def load_cifar10(
    path: str | Path | None, transform: _Transform, validation_transform: _Transform
) -> _ImageData:
    """Load 32 × 32 images into memory, or generate them if `path` is None."""
    splits = cifar.load_cifar(path)
    train, test = splits.train, splits.test
    validation = images.PilImages(test, validation_transform) if test else None
    dataset = images.PilImages(train, transform)
    return _ImageData(dataset, images.as_bytes(train), validation, splits.classes)


def load_image_folder(
    path: str | Path | None, transform: _Transform, validation_transform: _Transform, *, side: int
) -> _ImageData:
    """List image files, or generate them if `path` is None. Raw batches are cropped to `side`."""
    from trainsweep.data.jpeg import collate_photos  # a text workload needs no torchvision

    train, test = photos.load_photos(path)
    return _ImageData(
        dataset=photos.DecodedPhotos(train, transform),
        raw_dataset=photos.EncodedPhotos(train),
        validation=photos.DecodedPhotos(test, validation_transform) if test else None,
        classes=1 + max(label for _, label in train.files),
        collate=partial(collate_photos, side=side),
    )


def positive_int(value: object, name: str) -> int:
    """Return `value` as an int from 1 up, or raise a `ValueError` that starts with `name`."""
    return int(checked(whole_number(1), value, name))
