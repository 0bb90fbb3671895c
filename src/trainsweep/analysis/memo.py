"""Remembering what has been worked out from a frozen record, such as a result or a case."""

import functools
from collections.abc import Callable
from typing import TypeVar

Record = TypeVar("Record")
Found = TypeVar("Found")


def once_for_each(function: Callable[[Record], Found]) -> Callable[[Record], Found]:
    """Keep the answer on the record, as `cached_property` does. Callers must not change it.

    `functools.cache` would need records that hash, and would keep them alive.
    """
    key = f"{function.__module__}.{function.__name__}"

    @functools.wraps(function)
    def remembering(record: Record) -> Found:
        known: dict[str, Found] = record.__dict__
        if key not in known:
            known[key] = function(record)
        return known[key]

    return remembering
