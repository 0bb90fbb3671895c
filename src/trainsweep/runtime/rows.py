"""Whether a batch's own rows have changed, in tables too large to compare for each batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

Check = Callable[[Sequence[int]], bool]
_MOST_COPIED_BYTES = 256  # of a row


def check_of(table: Any) -> Check:
    """For a list, an array or a pandas table as it is now: have any of these rows changed?"""
    size = len(table)
    differs = _list_check(table) if isinstance(table, list) else _array_check(table)

    def changed(keys: Sequence[int]) -> bool:
        if keys and max(keys) >= size:
            keys = [key for key in keys if key < size]
        try:
            return bool(keys) and differs(keys)
        except (IndexError, TypeError, ValueError, RuntimeError):  # it shrank, or has new arrays
            return True

    return changed


def _list_check(table: list[Any]) -> Check:
    if all(getattr(row, "__dict__", None) for row in table):
        fields = [dict(vars(row)) for row in table]
        return lambda keys: any(vars(table[key]) != fields[key] for key in keys)
    kept = [row.copy() if type(row) in (dict, list) else row for row in table]
    return lambda keys: bool((pick := itemgetter(*keys, keys[0]))(table) != pick(kept))


def _array_check(table: Any) -> Check:
    def read(keys: Any) -> list[Any]:
        parts = [table] if isinstance(table, np.ndarray) else _blocks(table)
        return [_in_short(part[keys]) for part in parts]

    def differs(keys: Sequence[int]) -> bool:
        rows = np.array(keys)
        return [now.tobytes() for now in read(rows)] != [then[rows].tobytes() for then in kept]

    kept = [np.array(part) for part in read(slice(None))]
    return differs


def _in_short(rows: Any) -> Any:
    """Narrow rows as they are, and a sum for each wide one."""
    width = math.prod(rows.shape[1:]) * rows.itemsize
    if width <= _MOST_COPIED_BYTES or rows.dtype.hasobject:
        return rows
    flat = np.ascontiguousarray(rows).reshape(len(rows), width // rows.itemsize)
    return flat.view(f"u{math.gcd(width, 8)}").sum(1, dtype=np.uint64)


def _blocks(table: Any) -> list[Any]:
    """The arrays that pandas keeps its columns in. Asking for a column takes far longer."""
    return [block.values.T for block in table._mgr.blocks if isinstance(block.values, np.ndarray)]
