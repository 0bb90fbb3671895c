"""Photographs that stay on disk: the user's folder, or generated JPEG files."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from trainsweep.data.cache import cached
from trainsweep.data.containers import list_files, read_bytes
from trainsweep.data.folders import image_layout, open_rgb
from trainsweep.errors import InputError

_GENERATED_FILES = 400
_GENERATED_CLASSES = 10
_GENERATED_REPEATS = 125  # 50,000 samples an epoch, so starting one costs a realistic share


@dataclass(frozen=True)
class Photos:
    root: Path
    files: Sequence[tuple[str, int]]
    """Each file's path below the root, and its label."""
    kind: str

    def fingerprint(self) -> str:
        """Hash every name and label, and the contents of a few files."""
        digest = hashlib.sha256(json.dumps(self.files).encode())
        for name, _ in self.files[:: max(len(self.files) // 8, 1)]:
            digest.update(read_bytes(self.root / name))
        return digest.hexdigest()[:16]


class DecodedPhotos(Dataset[tuple[Any, int]]):
    """Decodes with PIL and transforms each sample, as torchvision's ImageFolder does."""

    def __init__(self, photos: Photos, transform: Callable[[Image.Image], Any]) -> None:
        self.source, self._transform = photos, transform

    def __len__(self) -> int:
        return len(self.source.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        name, label = self.source.files[index]
        file = self.source.root / name
        return self._transform(open_rgb(file, file)), label


class EncodedPhotos(Dataset[tuple[bytes, int, str]]):
    """Serves each file undecoded, with its label and its path."""

    def __init__(self, photos: Photos) -> None:
        self._photos = photos

    def __len__(self) -> int:
        return len(self._photos.files)

    def __getitem__(self, index: int) -> tuple[bytes, int, str]:
        name, label = self._photos.files[index]
        return read_bytes(self._photos.root / name), label, str(self._photos.root / name)


def load_photos(path: str | Path | None) -> tuple[Photos, Photos | None]:
    """Return the training and the validation files. A run lists or generates them once."""

    def write(folder: Path) -> None:
        splits = _generate(folder) if path is None else _list(Path(path))
        (folder / "index.json").write_text(json.dumps(splits))

    folder = cached(f"photos {path}", write)
    root, kind = (folder, "generated") if path is None else (Path(path), "image-folder")
    train, test = json.loads((folder / "index.json").read_text())
    return Photos(root, train, kind), Photos(root, test, kind) if test else None


def _list(path: Path) -> list[list[tuple[str, int]]]:
    if not path.is_dir():
        raise InputError(f"{path}: this workload reads files from disk. Give an unpacked folder.")
    layout = image_layout(list_files(path), str(path))
    if layout is None:
        raise InputError(
            f"{path}: no images by class found. Expected CLASS/*.jpg, or train/CLASS/."
        )
    return [[(str(file), label) for file, label in split] for split in layout]


def _generate(folder: Path) -> list[list[tuple[str, int]]]:
    """Write JPEG files like ImageNet's, about 500 × 375 pixels and 95 KB, tinted by class."""
    rng = np.random.default_rng(0)
    tints = rng.integers(0, 96, (_GENERATED_CLASSES, 3))
    files = []
    for number in range(_GENERATED_FILES + _GENERATED_FILES // 10):
        label = number % _GENERATED_CLASSES
        width, height = 500 + int(rng.integers(-20, 21)), 375 + int(rng.integers(-15, 16))
        coarse = (rng.integers(0, 110, (12, 16, 3)) + tints[label]).astype(np.uint8)
        smooth = np.asarray(
            Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)
        )
        grain = rng.integers(0, 50, (height, width, 1), dtype=np.uint8)
        Image.fromarray(smooth + grain).save(folder / f"{number}.jpg", quality=90)
        files.append((f"{number}.jpg", label))
    return [files[:_GENERATED_FILES] * _GENERATED_REPEATS, files[_GENERATED_FILES:]]
