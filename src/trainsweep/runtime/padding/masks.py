"""Finding the masks among a model's arguments, and the columns that are padding in every row."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainsweep.runtime.batches import leaves
from trainsweep.runtime.padding.cut import Cut

MASKED = -1e4
"""A score this low counts for nothing in a softmax or a maximum."""
_SHORTEST, _NO_LABEL = 4, -100


@dataclass(frozen=True)
class Mask:
    leaf: int
    """Its place among the leaves of the call's arguments."""
    marks_padding: bool = False
    """Whether it is true at the padding, and not at the tokens."""
    padding_id: int | None = None
    """Where it is the tokens themselves, from which the model makes its own mask."""

    def tokens(self, mask: Tensor) -> Tensor:
        return (mask == 0 if self.marks_padding else mask != (self.padding_id or 0)).flatten(0, -2)


def cut_of(masks: Sequence[Mask], inputs: Any) -> Cut | None:
    """What none of them needs. None for a call with other arguments. It waits for the GPU."""
    given = leaves(inputs)
    held: list[Any] = [next(iter(given[mask.leaf :]), None) for mask in masks]
    if not all(map(_may_be_mask, held)) or len({own.shape[-1] for own in held}) != 1:
        return None
    tokens = [mask.tokens(own) for mask, own in zip(masks, held)]
    used = torch.stack([own.any(0).cpu() for own in tokens]).any(0).tolist()
    if True not in used:
        return None
    end = len(used) - used[::-1].index(True)
    if masks[0].padding_id is not None:
        end = max([end, *_stated_lengths(given, tokens[0])])
    return Cut(len(held[0]), len(used), used.index(True), end)


def _stated_lengths(given: Sequence[Any], tokens: Tensor) -> list[int]:
    """The longest row by any vector of lengths, since a last token may have the padding's id."""
    seen, width = tokens.sum(1).cpu(), tokens.shape[1]
    vectors = (own.cpu() for own in given if isinstance(own, Tensor) and own.shape == seen.shape)
    return [int(own.max()) for own in vectors if ((seen <= own) & (own <= width)).all()]


def find_masks(model: Any, inputs: Any) -> list[Mask]:
    """Those that show padding, of the surest kind: named masks, other masks, or else token ids."""
    if not any(map(_may_be_mask, given := leaves(inputs))):
        return []
    found = []
    for leaf, (name, own) in enumerate(named_leaves(model, inputs)):
        if not _may_be_mask(own) or any(word in name for word in ("type", "label", "target")):
            continue
        is_named = "mask" in name or "pad" in name
        mask = _as_mask(leaf, name, own, is_named) or _as_ids(leaf, own)
        if mask and (cut := cut_of([mask], inputs)):
            are_ids = mask.padding_id is not None
            if are_ids or any(cut.dimensions(other) for other in given if other is not own):
                found.append(((not cut.share, are_ids, not is_named), cut.width, mask))
    best = min(found, key=lambda own: own[0], default=None)
    masks = [own[2] for own in found if best and own[:2] == best[:2]]
    return masks and masks + list(_other_texts(masks, given))


def _other_texts(masks: Sequence[Mask], given: Sequence[Any]) -> Iterator[Mask]:
    """Labels or ids of the same shape that have their own lengths, as a translation has."""
    known = [mask.tokens(given[mask.leaf]) for mask in masks]
    for leaf, own in enumerate(given):
        is_known = any(mask.leaf == leaf for mask in masks)
        if is_known or not _may_be_mask(own) or own.shape != known[0].shape:
            continue
        if (own == _NO_LABEL).any():
            yield Mask(leaf, padding_id=_NO_LABEL)
        elif (ids := _as_ids(leaf, own)) and own.max() > 1:  # or it is a mask
            tokens = ids.tokens(own).cpu()
            if not any(tokens.equal(other.cpu()) for other in known):
                yield ids


def _as_mask(leaf: int, name: str, own: Tensor, is_named: bool) -> Mask | None:
    """Its rows are runs of zeros and ones, or of zeros and what masks a score."""
    is_added = own.is_floating_point() and bool((own <= MASKED).any())
    if not ((own == 0) | (own <= MASKED if is_added else own == 1)).all():
        return None
    queries = (own != 0).reshape(len(own), -1, own.shape[-1])
    ones = queries.all(1) if queries.any(1).all() else queries.any(1)
    if (ones[:, 1:] != ones[:, :-1]).sum(1).max() > 1 + is_named:
        return None
    if "pad" in name:
        return Mask(leaf, is_added or not (ones[:, 0].all() and not ones[:, -1].any()))
    is_left = bool(ones[:, -1].all() and not ones[:, 0].any())
    return Mask(leaf, is_added or (is_left and "attention" not in name and own.dtype is torch.bool))


def _as_ids(leaf: int, own: Tensor) -> Mask | None:
    """Rows of unlike lengths, filled up at one end with an id that is found nowhere else."""
    if own.dim() != 2 or own.dtype not in (torch.int32, torch.int64):
        return None
    for rows in (own, own.flip(1)):
        padding = rows == rows[0, -1]
        are_runs = padding[:, -1].all() and (padding[:, 1:] >= padding[:, :-1]).all()
        if are_runs and len(padding.sum(1).unique()) > 1:
            return Mask(leaf, padding_id=int(rows[0, -1]))
    return None


def _may_be_mask(leaf: Any) -> bool:
    is_dense = type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested
    if not is_dense or leaf.dim() < 2 or not leaf.numel() or leaf.requires_grad:
        return False
    *between, width = leaf.shape[1:]
    return bool(width >= _SHORTEST and between in ([], [1], [width], [1, 1], [1, width]))


def named_leaves(model: Any, inputs: Any) -> list[tuple[str, Any]]:
    """Each leaf, with its key or else the name of its parameter."""
    arguments, options = inputs
    parameters = inspect.signature(getattr(model, "module", model).forward).parameters
    names = [*parameters, *["input"] * len(arguments)]
    found = []
    for name, value in (*zip(names, arguments), *options.items()):
        parts = value.items() if hasattr(value, "items") else [(name, value)]
        found += [(str(key), leaf) for key, part in parts for leaf in leaves(part)]
    return found
