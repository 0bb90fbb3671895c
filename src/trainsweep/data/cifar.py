"""CIFAR-10 from whatever form the user has, or its stand-in."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainsweep.data import cifar_records as records
from trainsweep.data.cache import cached
from trainsweep.data.containers import ARCHIVE_ENDINGS, Read, open_container
from trainsweep.data.folders import Labelled, image_layout
from trainsweep.data.generated import generate_cifar
from trainsweep.data.images import Images, Splits
from trainsweep.errors import InputError

# The kind, the names of its training and test files, and their parser.
_FORMATS = (
    ("cifar10-binary", r"data_batch_\d+\.bin", r"test_batch\.bin", records.parse_binary),
    ("cifar10-python", r"data_batch_\d+", r"test_batch", records.parse_pickle),
    ("cifar10-parquet", r"train.*\.parquet", r"test.*\.parquet", records.parse_parquet),
)


def load_cifar(path: str | Path | None) -> Splits:
    """Load the images at `path`, or generate some if it is None. A run decodes them once."""

    def write(folder: Path) -> None:
        splits = generate_cifar() if path is None else read_cifar(Path(path))
        (folder / "kind").write_text(splits.train.kind)
        for name, images in (("train", splits.train), ("test", splits.test)):
            if images is not None:
                np.save(folder / f"{name}-pixels.npy", images.pixels)
                np.save(folder / f"{name}-labels.npy", images.labels)
        np.save(folder / "train-planes.npy", splits.train.channels_first())

    folder = cached(f"cifar {path}", write)

    def split(name: str) -> Images:
        pixels, labels = (np.load(folder / f"{name}-{part}.npy") for part in ("pixels", "labels"))
        return Images(pixels, labels, (folder / "kind").read_text())

    train = replace(split("train"), planes=np.load(folder / "train-planes.npy"))
    return Splits(train, split("test") if (folder / "test-labels.npy").exists() else None)


def read_cifar(path: Path) -> Splits:
    files, read = open_container(path)
    for kind, train_name, test_name, parse in _FORMATS:
        train = [file for file in files if re.fullmatch(train_name, file.name)]
        if not train:
            continue
        if len({file.parent for file in train}) > 1:
            raise InputError(f"{path}: it holds several copies of CIFAR-10. Name one's folder.")
        test = [f for f in files if re.fullmatch(test_name, f.name) and f.parent == train[0].parent]
        parsed = [[parse(read(f), str(path / f)) for f in group] for group in (train, test)]
        return Splits(_join(parsed[0], kind), _join(parsed[1], kind) if test else None)
    layout = image_layout(files, str(path))
    archives = [file for file in files if file.name.lower().endswith(ARCHIVE_ENDINGS)]
    if layout is None and len(archives) == 1 and path.is_dir():
        return read_cifar(path / archives[0])
    if layout is None:
        raise InputError(
            f"{path}: no CIFAR-10 data found. Give a folder or an archive with Python batches"
            " (data_batch_1), binary batches (data_batch_1.bin), train-*.parquet, or images by"
            " class (train/CLASS/*.jpg)."
        )
    training, held_out = layout
    test_images = _decode(held_out, read, path) if held_out else None
    return Splits(_decode(training, read, path), test_images)


def _join(parts: Sequence[records.Records], kind: str) -> Images:
    pixels = np.ascontiguousarray(np.concatenate([pixels for pixels, _ in parts]))
    return Images(pixels, np.concatenate([labels for _, labels in parts]), kind)


def _decode(files: Labelled, read: Read, root: Path) -> Images:
    pixels = records.decode_images((str(root / file), read(file)) for file, _ in files)
    return Images(pixels, np.array([label for _, label in files], np.int64), "image-folder")
