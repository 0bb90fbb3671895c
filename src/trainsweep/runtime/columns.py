"""A whole data set as one tensor for each field of its samples."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from trainsweep.runtime.batches import is_text, leaves, map_leaves, with_leaves


class Ragged(Exception):
    """The samples do not stack into one tensor for each field."""


class TextColumn(list[str]):
    """A column of strings."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        """What a batch holds them in."""


def stack_columns(
    chunks: Iterable[list[Any]], size: int, device: torch.device
) -> tuple[Any, list[Any]]:
    """The batch's nesting, and up to `size` samples for each of its leaves."""
    template, columns, filled, layouts = None, list[Any](), 0, set()
    for chunk in chunks:
        # Among mixed types, such as 1 and 0.5, a batch's dtype depends on which samples it has.
        layouts |= set(map(_layout, chunk))
        if len(layouts) > 1:
            raise Ragged
        try:
            batch = default_collate(chunk)
        except RuntimeError as error:
            raise Ragged from error
        fields = leaves(batch)
        if not all(isinstance(field, Tensor) or is_text(field) for field in fields):
            raise Ragged
        if not filled:
            template = map_leaves(batch, lambda _: None)
            columns = [
                f.new_empty((size, *f.shape[1:]), device=device)
                if isinstance(f, Tensor)
                else TextColumn(type(f))
                for f in fields
            ]
        for column, field in zip(columns, fields):
            column[filled : filled + len(chunk)] = field
        filled += len(chunk)
    return template, [c[:filled] if isinstance(c, Tensor) else c for c in columns]


def _layout(sample: Any) -> Any:
    """A sample's nesting, types and shapes, without its values."""
    if isinstance(sample, (Tensor, np.ndarray)):
        return sample.dtype, sample.shape
    if isinstance(sample, (tuple, list)):
        return type(sample), *map(_layout, sample)
    if isinstance(sample, Mapping):
        return type(sample), *sample, *map(_layout, sample.values())
    return type(sample)


def nested_batches(template: Any, columns: Sequence[Sequence[Any]]) -> Iterator[Any]:
    """A batch for each entry of the columns. Plain containers take no Python call to build."""
    remaining = iter(columns)

    def build(node: Any) -> Iterator[Any]:
        if node is None:
            return iter(next(remaining))
        if type(node) in (list, tuple) and node:
            return map(type(node), zip(*map(build, node)))
        if type(node) is dict and node:
            values = zip(*map(build, node.values()))
            return map(dict, map(zip, itertools.repeat(node), values))
        own = [next(remaining) for _ in leaves(node)]
        return (with_leaves(node, [c[n] for c in own]) for n in range(len(columns[0])))

    return build(template)


def bytes_in(samples: Any) -> int:
    return sum(
        leaf.numel() * leaf.element_size()
        if isinstance(leaf, Tensor)
        else int(getattr(leaf, "nbytes", sys.getsizeof(leaf)))
        for leaf in leaves(samples)
    )
