"""Labelled 32 × 32 images in memory, and the data sets that serve them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import Dataset

SIDE = 32


@dataclass(frozen=True)
class Images:
    pixels: NDArray[np.uint8]
    """Shaped (count, height, width, 3)."""
    labels: NDArray[np.int64]
    kind: str
    """Where they came from, as the result file names it."""
    planes: NDArray[np.uint8] | None = None
    """The same pixels with channels first, where a run has prepared them."""

    def channels_first(self) -> NDArray[np.uint8]:
        # Copied, or batches would keep the channels-last strides, and so would the convolutions.
        return self.pixels.transpose(0, 3, 1, 2).copy() if self.planes is None else self.planes

    def fingerprint(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.pixels).data)
        digest.update(self.labels.tobytes())
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Splits:
    train: Images
    test: Images | None

    @property
    def classes(self) -> int:
        """Ten, as in CIFAR-10, unless a folder of images has more."""
        return max(10, int(self.train.labels.max()) + 1)


class PilImages(Dataset[tuple[Any, int]]):
    """Serves each sample as torchvision's CIFAR10 does, at the same cost: array, PIL, transform."""

    def __init__(self, images: Images, transform: Callable[[Image.Image], Any]) -> None:
        self.source = images
        self.pixels, self.labels = images.pixels, images.labels.tolist()
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def as_bytes(images: Images) -> Dataset[tuple[torch.Tensor, ...]]:
    """Return the samples before any transform: uint8, channels first."""
    pixels = torch.from_numpy(images.channels_first())
    return torch.utils.data.TensorDataset(pixels, torch.from_numpy(images.labels))
