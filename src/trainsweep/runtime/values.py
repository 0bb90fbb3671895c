"""Noticing a change inside what Python cannot look into: arrays, tables and generators."""

from __future__ import annotations

import copyreg
import enum
import functools
import io
import logging
import pickle
import random
import types
import warnings
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

_MOST_COPIED_BYTES = 4 * 2**20
_MOST_CHEAP_BYTES, MOST_CHEAP_VALUES = 2**17, 16
_COLUMNS = 4093  # a prime, so that no array's own rows line up with them
_FIXED = (
    *(enum.Enum, logging.Logger, np.generic, np.dtype, np.ufunc, torch.dtype, torch.device),
    *(types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType, type(...)),
)
_FIXED_FROM = (
    *("pyarrow", "_thread", "re", "typing", "_abc", "torch._ops", "datetime", "decimal"),
    *("trainsweep.runtime.caches.frozen", "trainsweep.runtime.caches.samples"),
)
_PICKLED_FROM = ("pandas", "PIL")
_SHARED_FROM = ("multiprocessing", "socket", "ssl", "subprocess", "threading", "queue")
_GLOBAL_GENERATORS = (random._inst, np.random.mtrand._rand, torch.default_generator)


class Value:
    """Something that `read` gives as a value to compare, and that `write` may put back."""

    is_generator = False

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], Any] | None = None, size: int = 0
    ) -> None:
        self.read, self._write, self.size, self._kept = read, write, size, read()
        self.hint: Callable[[], bool] | None = None
        """A quick test that shows most changes."""
        self.version: Callable[[], int] | None = None

    def changed(self) -> bool:
        return bool(self.read() != self._kept)

    def undo(self) -> None:
        if self._write is not None and self.changed():
            self._write(self._kept)


def cheapest(values: list[Value]) -> list[Callable[[], bool]]:
    """The tests that together take microseconds."""
    tests, room = [], _MOST_CHEAP_BYTES
    for value in values[:MOST_CHEAP_VALUES]:
        if value.hint is not None:
            tests.append(value.hint)
        elif 0 < value.size <= room:
            tests.append(value.changed)
            room -= value.size
    return tests


def is_table(item: Any, few: int) -> bool:
    """Whether it has rows, and more in them than the quick tests cover."""
    kind = type(item)
    if kind is np.ndarray:
        return bool(item.ndim and (len(item) > few or item.nbytes > _MOST_CHEAP_BYTES))
    if kind is list:
        return len(item) > few
    return kind.__name__ in ("DataFrame", "Series") and _is_from(kind, ["pandas"])


def is_plain_object(item: Any) -> bool:
    """Whether its attributes are all that it has."""
    kind: Any = type(item)
    return _is_plain_class(kind) and not isinstance(item, _FIXED)


@functools.cache
def _is_plain_class(kind: Any) -> bool:
    native = (vars(base).get("__new__") for base in kind.__mro__[:-1])
    return (
        not any(isinstance(new, types.BuiltinFunctionType) for new in native)
        and bool(kind.__dictoffset__ or hasattr(kind, "__slots__") or copyreg._slotnames(kind))  # type: ignore[attr-defined]
        and not _is_from(kind, (*_FIXED_FROM, *_PICKLED_FROM, *_SHARED_FROM, "h5py", "functools"))
    )


def _is_from(kind: type, packages: Iterable[str]) -> bool:
    return any(f"{kind.__module__}.".startswith(f"{name}.") for name in packages)


def value_of(item: Any) -> tuple[Value | None, Iterable[Any]]:
    """What to compare of it, and the objects and paths inside it. Raises if it cannot be seen."""
    kind = type(item)
    if isinstance(item, np.memmap) and item.mode == "r":
        return None, [str(item.filename)]
    if isinstance(item, np.ndarray):
        if item.dtype.hasobject:
            return Value(lambda: list(map(id, item.flat))), list(item.flat)
        return _array(item), ()
    if isinstance(item, torch.Tensor):
        return _tensor(item), ()
    if kind is object or isinstance(item, _FIXED) or _is_from(kind, _FIXED_FROM):
        return None, ()
    if isinstance(
        item, (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
    ):
        return None if any(item is own for own in _GLOBAL_GENERATORS) else _generator(item), ()
    if hasattr(item, "cache_info"):  # functools.lru_cache
        was_empty = not item.cache_info().currsize
        clear = (lambda _: item.cache_clear()) if was_empty else None
        return Value(lambda: item.cache_info().currsize, clear), [item.__wrapped__]
    if _is_from(kind, ["h5py"]):
        return None, [item.file.filename]
    if isinstance(item, io.IOBase) and hasattr(item, "name"):
        return None, [item.name] if item.closed or item.readable() else []
    if _is_from(kind, _SHARED_FROM):
        raise TypeError(kind)
    return Value(functools.partial(_pickled, item)), ()


def _array(array: np.ndarray[Any, Any]) -> Value:
    if array.nbytes > _MOST_COPIED_BYTES:
        return Value(lambda: (array.shape, sums_of(_as_bytes(array))), size=array.nbytes)

    def write(kept: bytes) -> None:
        array[...] = np.frombuffer(kept, array.dtype).reshape(array.shape)

    return Value(array.tobytes, write, array.nbytes)


def _tensor(tensor: torch.Tensor) -> Value:
    """By its bytes, since a write through `.data` or `.numpy()` leaves no other trace."""
    dense = tensor.detach()

    def as_bytes() -> torch.Tensor:
        return tensor.detach().to_dense().reshape(-1).contiguous().view(torch.uint8)

    def write(kept: bytes) -> None:
        flat = torch.frombuffer(bytearray(kept), dtype=dense.dtype)
        tensor.data.copy_(flat.view(dense.shape))

    if (size := dense.numel() * dense.element_size()) > _MOST_COPIED_BYTES:
        value = Value(lambda: sums_of(as_bytes()))
    else:
        value = Value(lambda: as_bytes().cpu().numpy().tobytes(), write, size)
    if not tensor.is_inference():
        version, value.version = tensor._version, functools.partial(getattr, tensor, "_version")
        value.hint = lambda: tensor._version != version and value.changed()
    return value


def _as_bytes(array: np.ndarray[Any, Any]) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about an array that is not writable
        return torch.from_numpy(array.ravel("K").view(np.uint8))


def sums_of(flat: torch.Tensor) -> tuple[int, ...]:
    """Sums along the rows and the columns of its words, which is many times as fast as a hash."""
    if flat.storage_offset() % 8:
        flat = flat.clone()
    whole = len(flat) - len(flat) % (8 * _COLUMNS)
    words = flat[:whole].view(torch.int64).view(-1, _COLUMNS)
    parts = words.sum(0), words.sum(1), flat[whole:].clone()  # NumPy must not share its memory
    return tuple(zlib.crc32(part.cpu().numpy().tobytes()) for part in parts)


def _generator(own: Any) -> Value:
    if isinstance(own, torch.Generator):
        value = Value(
            lambda: own.get_state().tolist(),
            lambda kept: own.set_state(torch.tensor(kept, dtype=torch.uint8)),
        )
    elif isinstance(own, np.random.Generator):
        bits = own.bit_generator
        value = Value(
            lambda: pickle.dumps(bits.state),
            lambda kept: setattr(bits, "state", pickle.loads(kept)),
        )
    else:
        value = Value(
            lambda: pickle.dumps(own.__getstate__()),
            lambda kept: own.__setstate__(pickle.loads(kept)),
        )
    value.is_generator = True
    return value


def _pickled(item: Any) -> list[int]:
    parts: list[Any] = []
    pickler = pickle.Pickler(file := io.BytesIO(), 5, buffer_callback=parts.append)
    pickler.fast = True  # or the bytes would depend on which equal objects are the same one
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pickler.dump(item)
    return [zlib.crc32(file.getbuffer()), *(zlib.crc32(part.raw()) for part in parts)]
