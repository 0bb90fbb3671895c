"""Finding the mask among a model's arguments, and the columns that are padding in every row."""

from __future__ import annotations

import inspect
import linecache
import re
from collections.abc import MutableMapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainsweep.runtime.batches import leaves, map_leaves, tensors
from trainsweep.runtime.places import users_frames

_SHORTEST = 4


@dataclass(frozen=True)
class Mask:
    leaf: int
    """Its place among the leaves of the call's arguments."""
    name: str
    marks_padding: bool
    """Whether it is true at the padding, and not at the tokens."""
    others: tuple[str, ...]
    """The names of the other arguments that have its columns."""

    def cut_of(self, inputs: Any) -> Cut | None:
        """None for a call with other arguments. It waits for the GPU."""
        mask: Any = next(iter(leaves(inputs)[self.leaf :]), None)
        if not _may_be_mask(mask):
            return None
        used = ((mask == 0) if self.marks_padding else (mask != 0)).any(0).tolist()
        if True not in used:
            return None
        return Cut(len(mask), len(used), used.index(True), len(used) - used[::-1].index(True))


@dataclass(frozen=True)
class Cut:
    rows: int
    width: int
    start: int
    end: int

    @property
    def share(self) -> float:
        return 1 - (self.end - self.start) / self.width

    def with_margin(self) -> Cut:
        """It leaves each row some padding, which a maximum over masked values may pick."""
        return replace(self, start=max(self.start - 1, 0), end=min(self.end + 1, self.width))

    def fits(self, leaf: Any) -> bool:
        """Position ids may have one row for all."""
        shapes = (self.rows, self.width), (1, self.width)
        return isinstance(leaf, Tensor) and leaf.shape[:2] in shapes

    def of(self, inputs: Any) -> Any:
        return map_leaves(
            inputs,
            lambda own: own[:, self.start : self.end].contiguous() if self.fits(own) else own,
        )

    def rest_of(self, tensor: Tensor, dimension: int = 1) -> Tensor:
        after = tensor.narrow(dimension, self.end, self.width - self.end)
        return torch.cat([tensor.narrow(dimension, 0, self.start), after], dimension)


def find_mask(model: Any, arguments: Any, options: Any) -> Mask | None:
    """A matrix whose rows are runs of zeros and ones, beside a tensor with the same columns."""
    named = _named_leaves(model, arguments, options)
    found = []
    for leaf, (name, own) in enumerate(named):
        if not _may_be_mask(own) or any(word in name for word in ("type", "label", "target")):
            continue
        others = [
            n
            for n, t in named
            if isinstance(t, Tensor) and t is not own and t.shape[:2] == own.shape
        ]
        if not others or not ((own == 0) | (own == 1)).all():
            continue
        ones = own != 0
        is_named = "mask" in name or "pad" in name
        if (ones[:, 1:] != ones[:, :-1]).sum(1).max() <= 1 + is_named:
            is_left = bool(ones[:, -1].all() and not ones[:, 0].any())
            marks_padding = "pad" in name or (
                is_left and "attention" not in name and own.dtype is torch.bool
            )
            if "pad" in name and ones[:, 0].all() and not ones[:, -1].any():
                marks_padding = False
            found.append((not is_named, leaf, Mask(leaf, name, marks_padding, tuple(others))))
    return min(found)[2] if found else None


def callers_names(model: Any, inputs: Any, mask: Mask) -> dict[str, str]:
    """How the user's running line holds the mask and the others, by the model's names for them."""
    held: dict[int, str] = {}
    for frame in users_frames()[:1]:
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        words = set(re.findall(r"\w+", line))
        for name, value in sorted(frame.f_locals.items(), key=lambda own: own[0] in words):
            if isinstance(value, MutableMapping) and name in words:
                held |= {id(own): f"{name}[{key!r}]" for key, own in value.items()}
            held[id(value)] = name
    named = dict(_named_leaves(model, *inputs))
    return {
        own: held[id(named[own])] for own in (*mask.others, mask.name) if id(named[own]) in held
    }


def _may_be_mask(leaf: Any) -> bool:
    is_dense = type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested
    return bool(
        is_dense
        and leaf.dim() == 2
        and leaf.shape[1] >= _SHORTEST
        and len(leaf)
        and not leaf.requires_grad
    )


def _named_leaves(model: Any, arguments: Any, options: Any) -> list[tuple[str, Any]]:
    """Each leaf, with its key or else the name of its parameter."""
    if len(tensors((arguments, options))) < 2:
        return []
    parameters = inspect.signature(getattr(model, "module", model).forward).parameters
    names = [*parameters, *["input"] * len(arguments)]
    found = []
    for name, value in (*zip(names, arguments), *options.items()):
        parts = value.items() if hasattr(value, "items") else [(name, value)]
        found += [(str(key), leaf) for key, part in parts for leaf in leaves(part)]
    return found
