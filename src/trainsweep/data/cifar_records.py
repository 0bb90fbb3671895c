"""CIFAR-10's batch files: Python pickles, binary records and parquet."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainsweep.data.containers import most_unpacked_bytes
from trainsweep.data.folders import open_rgb
from trainsweep.data.images import SIDE
from trainsweep.errors import InputError

Records = tuple[NDArray[np.uint8], NDArray[np.int64]]
_PIXEL_BYTES = 3 * SIDE * SIDE
_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype")


def parse_binary(raw: bytes, name: str) -> Records:
    """Parse a binary batch: each record is a label byte, then the red, green and blue planes."""
    if not raw or len(raw) % (_PIXEL_BYTES + 1):
        raise InputError(
            f"{name}: its {len(raw):,} bytes are not a whole number of CIFAR-10 records"
            f" ({_PIXEL_BYTES + 1:,} bytes each). Is the file cut short?"
        )
    rows = np.frombuffer(raw, np.uint8).reshape(-1, _PIXEL_BYTES + 1)
    return _records(rows[:, 1:], rows[:, 0], name)


def parse_pickle(raw: bytes, name: str) -> Records:
    try:
        batch = _PlainUnpickler(io.BytesIO(raw), encoding="latin1").load()
        fields = {k.decode() if isinstance(k, bytes) else k: v for k, v in batch.items()}
        rows, labels = _array(fields["data"]), _array(fields["labels"])
    except KeyError as error:
        raise InputError(f"{name}: not a CIFAR-10 batch: it has no {error}.") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{name}: not a CIFAR-10 batch: {error}.") from None
    if rows.dtype != np.uint8 or rows.shape[1:] != (_PIXEL_BYTES,) or not len(rows):
        raise InputError(f"{name}: its data are not rows of {_PIXEL_BYTES:,} bytes.")
    return _records(rows, labels, name)


def parse_parquet(raw: bytes, name: str) -> Records:
    """Parse Hugging Face's layout: `img` holds each image file under `bytes`, beside `label`."""
    try:
        import pyarrow as pa
        from pyarrow import parquet
    except ImportError:
        raise InputError(f"{name}: reading parquet needs pyarrow: pip install pyarrow.") from None
    try:
        source = parquet.ParquetFile(pa.BufferReader(raw))
        groups = map(source.metadata.row_group, range(source.num_row_groups))
        size = sum(max(group.total_byte_size, group.num_rows * _PIXEL_BYTES) for group in groups)
        if size > most_unpacked_bytes(len(raw)):
            raise InputError(f"{name}: it expands to {size / 1e6:,.0f} MB, too much for its size.")
        table = source.read(use_threads=False)
        column = "image" if "image" in table.column_names else "img"
        files = [bytes(cell["bytes"]) for cell in table[column].to_pylist()]
        labels = np.array(table["label"].to_pylist())
    except (pa.ArrowException, OSError, KeyError, TypeError) as error:
        raise InputError(f"{name}: not CIFAR-10 in parquet (img, label): {error}.") from None
    pixels = decode_images((f"{name}, row {row}", file) for row, file in enumerate(files))
    return _records(pixels.transpose(0, 3, 1, 2), labels, name)


def decode_images(files: Iterable[tuple[str, bytes]]) -> NDArray[np.uint8]:
    pixels = bytearray()
    for name, file in files:
        image = open_rgb(io.BytesIO(file), name)
        if image.size != (SIDE, SIDE):
            raise InputError(
                f"{name}: it is {image.width} × {image.height} pixels, but this workload needs"
                f" {SIDE} × {SIDE}. resnet50 takes images of any size."
            )
        pixels += image.tobytes()
    return np.frombuffer(pixels, np.uint8).reshape(-1, SIDE, SIDE, 3)


def _records(rows: NDArray[np.uint8], labels: NDArray[Any], name: str) -> Records:
    if labels.shape != (len(rows),):
        raise InputError(f"{name}: it has {len(rows):,} images but {labels.size:,} labels.")
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() > 9:
        raise InputError(f"{name}: CIFAR-10's labels are 0 to 9, and this file has others.")
    return rows.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1), labels.astype(np.int64)


class _NumpyStub:
    """Stands in for a numpy object while unpickling, and only remembers what it was given."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _latin1(text: str | bytes, encoding: str = "latin1") -> bytes:
    return text.encode("latin1") if isinstance(text, str) else text


class _PlainUnpickler(pickle.Unpickler):
    """Imports nothing and calls nothing that the file names, not even numpy."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return _latin1
        if module.split(".")[0] == "numpy" and name in _NUMPY_NAMES:
            return _NumpyStub
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")


def _array(value: Any) -> NDArray[Any]:
    if not isinstance(value, _NumpyStub):
        return np.asarray(value)
    if value.state is None:  # protocol 5
        raw, dtype, shape, order = value.args[:4]
    else:
        _, shape, dtype, fortran, raw = value.state
        order = "F" if fortran else "C"
    kind = np.dtype(dtype.state[1] + dtype.args[0])
    if kind.kind not in "iu":
        raise ValueError(f"it holds an array of {kind}")
    array: NDArray[Any] = np.frombuffer(_latin1(raw), kind).reshape(shape, order=order)
    return array
