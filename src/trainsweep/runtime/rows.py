"""Whether a batch's own rows have changed, in tables too large to compare for each batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Check = Callable[[Sequence[int]], bool]
_MOST_COPIED_BYTES = 256  # of a row


def check_of(table: Any) -> Check:
    """For a list, an array or a pandas table as it is now: have any of these rows changed?"""
    read, size = _reader(table), len(table)
    is_list = isinstance(table, list)
    kept = [_copy(row) for row in read(range(size))] if is_list else read(slice(None))
    kept = kept if is_list else [np.array(part) for part in kept]

    def changed(keys: Sequence[int]) -> bool:
        keys = [key for key in keys if 0 <= key < size]
        try:
            if is_list:
                return bool(read(keys) != [kept[key] for key in keys])
            return [part.tobytes() for part in read(keys)] != [p[keys].tobytes() for p in kept]
        except (IndexError, ValueError, RuntimeError):  # it has shrunk, or a row has a new array
            return True

    return changed


def _reader(table: Any) -> Callable[[Any], list[Any]]:
    if isinstance(table, list):
        return lambda keys: [getattr(table[key], "__dict__", None) or table[key] for key in keys]
    if isinstance(table, np.ndarray):
        return lambda keys: [_in_short(table[keys])]
    return lambda keys: [
        _in_short(block.values.T[keys])
        for block in table._mgr.blocks
        if isinstance(block.values, np.ndarray)
    ]


def _copy(row: Any) -> Any:
    return row.copy() if type(row) in (dict, list) else row


def _in_short(rows: Any) -> Any:
    """Narrow rows as they are, and a sum for each wide one."""
    width = math.prod(rows.shape[1:]) * rows.itemsize
    if width <= _MOST_COPIED_BYTES or rows.dtype.hasobject:
        return rows
    flat = np.ascontiguousarray(rows).reshape(len(rows), width // rows.itemsize)
    return flat.view(f"u{math.gcd(width, 8)}").sum(1, dtype=np.uint64)
