"""Values by number, in memory that a process shares with the workers that it forks."""

from __future__ import annotations

import contextlib
import io
import mmap
import multiprocessing
import pickle
import random
import types
from typing import Any

import numpy as np
import torch

_LONGEST_WAIT_SECONDS = 0.05  # a worker may have been ended while it held the lock
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_USED, _HITS = 0, 1


class SharedStore:
    def __init__(self, count: int, most_bytes: int) -> None:
        self._data = mmap.mmap(
            -1, max(most_bytes, 1)
        )  # only the pages that are written take memory
        table = np.frombuffer(mmap.mmap(-1, 16 * (count + 1)), np.int64).reshape(-1, 2)
        self._totals, self._places = table[0], table[1:]
        self._lock = multiprocessing.get_context("fork").Lock()

    @property
    def hits(self) -> int:
        return int(self._totals[_HITS])

    @property
    def free_bytes(self) -> int:
        return len(self._data) - int(self._totals[_USED])

    def get(self, number: int) -> bytes | None:
        start, size = self._places[number].tolist()
        self._totals[_HITS] += bool(size)
        return self._data[start : start + size] if size else None

    def put(self, number: int, value: bytes) -> None:
        """Does nothing once it is full."""
        if not self._lock.acquire(timeout=_LONGEST_WAIT_SECONDS):
            return
        start = int(self._totals[_USED])
        if fits := start + len(value) <= len(self._data):
            self._totals[_USED] += len(value)
        self._lock.release()
        if fits:
            self._data[start : start + len(value)] = value
            self._places[number, 0], self._places[number, 1] = start, len(value)


class Packer:
    """Turns data into bytes and back. Data sets, transforms and generators stay themselves."""

    def __init__(self) -> None:
        self.learns = True
        """Whether it takes on new such objects. It may only before a fork."""
        self.known: dict[int, Any] = {}

    def pack(self, value: Any) -> bytes:
        pickler = _DataPickler(file := io.BytesIO(), 5)
        pickler.packer, pickler.arrays, pickler.made = self, [], []
        pickler.dump(value)
        return file.getvalue()

    def unpack(self, packed: bytes) -> Any:
        reader = _DataUnpickler(io.BytesIO(packed))
        reader.packer = self
        return reader.load()


class _DataPickler(pickle.Pickler):
    packer: Packer
    arrays: list[Any]
    made: list[Any]
    """The arrays that were given, and those that stand for one of them."""

    def persistent_id(self, item: Any) -> int | None:
        if id(item) not in self.packer.known:
            acts = callable(item) and not isinstance(item, _NAMED)
            if not (
                acts or isinstance(item, (*_GENERATORS, types.ModuleType, torch.utils.data.Dataset))
            ):
                return None
            if not self.packer.learns:
                raise pickle.PicklingError(type(item))
            self.packer.known[id(item)] = item
        return id(item)

    def reducer_override(self, item: Any) -> Any:
        """Torch's own way is slow, and takes all of a view's base. Both keep their layout here."""
        if isinstance(item, (torch.Tensor, np.ndarray)) and not any(
            item is own for own in self.made
        ):
            self._require_alone(item)
        if type(item) is torch.Tensor and item.dtype is not torch.bfloat16 and not item.is_sparse:
            self.made.append(item.numpy())
            return torch.from_numpy, (self.made[-1],)
        if type(item) is np.ndarray and not item.flags.c_contiguous:
            order = np.argsort([-abs(stride) for stride in item.strides], kind="stable").tolist()
            self.made.append(np.ascontiguousarray(item.transpose(order)))
            return np.transpose, (self.made[-1], np.argsort(order).tolist())
        return NotImplemented

    def _require_alone(self, item: Any) -> None:
        """Two views of one memory would come back apart, so a write to one would miss the other."""
        with contextlib.suppress(TypeError):  # a tensor that NumPy has no type for
            array = np.asarray(item)
            if any(np.shares_memory(array, own) for own in self.arrays):
                raise pickle.PicklingError("views of one memory")
            self.arrays.append(array)


class _DataUnpickler(pickle.Unpickler):
    packer: Packer

    def persistent_load(self, key: int) -> Any:
        return self.packer.known[key]
