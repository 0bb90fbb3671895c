"""Batches: any nesting of tuples, lists and mappings."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def is_text(value: Any) -> bool:
    """Whether this is a column of strings, one for each sample. That counts as a single leaf."""
    return type(value) in (list, tuple) and bool(value) and all(isinstance(v, str) for v in value)


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """The same nesting, in the same container types, with each leaf changed."""
    if isinstance(batch, Tensor) or is_text(batch):
        return change(batch)
    if isinstance(batch, (tuple, list)):
        items = [map_leaves(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        changed = {key: map_leaves(value, change) for key, value in batch.items()}
        if type(batch) is dict or not isinstance(batch, MutableMapping):
            return changed
        clone = copy.copy(batch)
        for key, value in changed.items():
            clone[key] = value
        return clone
    return change(batch)


def leaves(batch: Any) -> list[Any]:
    if isinstance(batch, Tensor) or is_text(batch):
        return [batch]
    if isinstance(batch, (tuple, list, Mapping)):
        items = batch.values() if isinstance(batch, Mapping) else batch
        return [leaf for item in items for leaf in leaves(item)]
    return [batch]


def leaves_like(template: Any, batch: Any) -> list[Any] | None:
    """The batch's leaves in the template's order, or None if its keys or lengths are others."""
    if is_text(template) or not isinstance(template, (tuple, list, Mapping)):
        return [batch]
    if isinstance(template, Mapping):
        if not isinstance(batch, Mapping) or batch.keys() != template.keys():
            return None
        template, batch = list(template.values()), [batch[key] for key in template]
    if not isinstance(batch, (tuple, list)) or len(batch) != len(template):
        return None
    found = []
    for part in map(leaves_like, template, batch):
        if part is None:
            return None
        found += part
    return found


def tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)]


def with_leaves(template: Any, new: Iterable[Any]) -> Any:
    remaining = iter(new)
    return map_leaves(template, lambda _: next(remaining))


def to_device(batch: Any, device: torch.device, *, non_blocking: bool = False) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(batch, move)


def map_results(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A model's result with its tensors changed, or that very result if none is."""
    if isinstance(result, Tensor):
        return change(result)
    own = leaves(result)
    new = [change(leaf) if isinstance(leaf, Tensor) else leaf for leaf in own]
    return result if all(a is b for a, b in zip(own, new)) else with_leaves(result, new)


def own_copy(batch: Any) -> Any:
    """A copy that a collate or a loss may change in place."""
    return map_leaves(batch, lambda v: v.clone() if isinstance(v, Tensor) else copy.deepcopy(v))


def digest(batch: Any, depth: int = 3) -> str:
    """A hash of the contents, looking `depth` objects deep into attributes."""
    hashed = hashlib.sha256()
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor):
            flat = leaf.detach().to_dense().cpu().flatten().contiguous()
            hashed.update(flat.clone().view(torch.uint8).numpy().tobytes())
        elif hasattr(leaf, "tobytes"):  # an array, or an image
            hashed.update(leaf.tobytes())
        elif leaf is None or isinstance(leaf, (str, bytes, int, float)) or is_text(leaf):
            hashed.update(repr(leaf).encode())
        else:
            names = (
                [*getattr(leaf, "__dict__", ()), *getattr(leaf, "__slots__", ())] if depth else []
            )
            inside = digest([getattr(leaf, name, None) for name in names], depth - 1)
            hashed.update(f"{type(leaf).__name__} {inside}".encode())
    return hashed.hexdigest()[:16]
