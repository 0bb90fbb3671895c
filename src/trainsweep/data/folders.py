"""Folders of images, with a subfolder for each class."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO

from PIL import Image

from trainsweep.errors import InputError

_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".ppm", ".tif", ".tiff", ".gif"}
_TEST_FOLDERS = ("test", "val", "valid", "validation")

Labelled = list[tuple[PurePath, int]]


def image_layout(files: Sequence[PurePath], name: str) -> tuple[Labelled, Labelled] | None:
    """Label the training and test images: `CLASS/*.jpg` or `train/CLASS/*.jpg`, at any depth."""
    images = [f for f in files if f.suffix.lower() in _SUFFIXES and len(f.parts) > 1]
    if not images:
        return None
    depth = 0
    while (
        len({file.parts[depth] for file in images}) == 1
        and images[0].parts[depth] != "train"
        and all(len(file.parts) > depth + 2 for file in images)
    ):
        depth += 1
    tops = {file.parts[depth] for file in images}
    train, test = images, []
    if "train" in tops and any(f.parts[depth] == "train" and f.parts[depth + 2 :] for f in images):
        test_top = next((top for top in _TEST_FOLDERS if top in tops), None)
        train, test = (
            [f for f in images if f.parts[depth] == top and f.parts[depth + 2 :]]
            for top in ("train", test_top)
        )
        depth += 1
    labels = {label: i for i, label in enumerate(sorted({file.parts[depth] for file in train}))}
    for file in test:
        if file.parts[depth] not in labels:
            raise InputError(f"{name}: {file.parent} is not a class of the training images.")
    return (
        [(file, labels[file.parts[depth]]) for file in train],
        [(file, labels[file.parts[depth]]) for file in test],
    )


def open_rgb(file: Path | IO[bytes], name: object) -> Image.Image:
    with reading_image(name), Image.open(file) as image:
        return image.convert("RGB")


@contextmanager
def reading_image(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise InputError(f"{name}: this image is broken. Remove or replace it.") from None
