"""Copies of a data set that share its data, and hold other transforms."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from trainsweep.runtime.derived.steps import is_stock

_MOST_SEARCHED_ITEMS = 1024  # a longer list holds samples, not transforms or data sets


def with_transforms(dataset: Any, replacement: Callable[[Any], Any]) -> Any:
    """A copy with each transform replaced, also in the data sets that it wraps.

    Lists and dicts are copied too, so that a data set which caches samples keeps its own cache.
    """
    copies: dict[int, Any] = {}

    def copied(holder: Any) -> Any:
        if id(holder) not in copies:
            clone = copies[id(holder)] = copy.copy(holder)
            if clone is not holder and hasattr(clone, "__dict__"):
                # A new dict, since a __setstate__ may have adopted the original's.
                fields = {name: visit(value, name) for name, value in vars(clone).items()}
                object.__setattr__(clone, "__dict__", fields)
        return copies[id(holder)]

    def visit(value: Any, name: str) -> Any:
        if _holds_transforms(value):
            return copied(value)
        if _is_transform(value, name):
            return replacement(value)
        if type(value) not in (list, tuple, dict):
            return value
        if len(value) > _MOST_SEARCHED_ITEMS:
            return copy.copy(value)
        if type(value) is dict:
            return {key: visit(item, name) for key, item in value.items()}
        return type(value)(visit(item, name) for item in value)

    return copied(dataset)


def _holds_transforms(value: Any) -> bool:
    if isinstance(value, Dataset) or type(value).__name__ == "StandardTransform":
        return True
    # A data set need not inherit from Dataset.
    indexed = hasattr(type(value), "__getitem__") and not isinstance(value, nn.Module)
    fields = getattr(value, "__dict__", {}) if indexed else {}
    return any(_is_transform(field, name) for name, field in fields.items())


def _is_transform(value: Any, name: str) -> bool:
    """Whether it is torchvision's, or is named as a transform and so may be named in a refusal."""
    steps = [value, *value] if isinstance(value, nn.Sequential) else [value]
    stock = any(is_stock(kind) for step in steps for kind in type(step).__mro__)
    return callable(value) and (stock or "transform" in name)
