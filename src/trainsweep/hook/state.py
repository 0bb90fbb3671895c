"""Noticing that a program has changed its data set, without reading a sample."""

from __future__ import annotations

import zlib
from typing import Any

import torch

_DEPTH = 5
_MOST_OPENED_ITEMS = 64  # the items of a longer list are compared by identity
_MOST_HASHED_BYTES = 16 * 2**20


def state_of(value: Any, depth: int = _DEPTH) -> Any:
    """What differs between two calls if the value's attributes were changed in between."""
    if value is None or isinstance(value, (bool, int, float, str, bytes)):
        return repr(value) if isinstance(value, float) else value
    if isinstance(value, torch.Tensor):
        return id(value), None if value.is_inference() else value._version
    if hasattr(value, "__array_interface__") and hasattr(value, "nbytes"):
        small = value.nbytes <= _MOST_HASHED_BYTES
        return value.shape, zlib.crc32(value.tobytes()) if small else id(value)
    if isinstance(value, (dict, list, tuple, set)):
        items = list(value.values() if isinstance(value, dict) else value)
        if len(items) > _MOST_OPENED_ITEMS or not depth:
            return hash(tuple(map(id, items)))
        return [state_of(item, depth - 1) for item in items]
    fields = getattr(value, "__dict__", None)
    if depth and type(fields) is dict and not isinstance(value, (type, type(zlib))):
        return type(value), state_of(fields, depth)
    return id(value)
