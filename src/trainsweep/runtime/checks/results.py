"""Whether two calls of a model gave the same, to rounding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainsweep.runtime.batches import tensors

# As a share of a tensor's largest value. On a GPU, convolutions use TF32 by default.
_EXACT, _ON_A_GPU, _HALF = 1e-4, 4e-3, 4e-2


def are_alike(found: Any, wanted: Any, *, is_half: bool = False) -> bool:
    """`is_half` says that they were computed in 16 bits, whatever type they have now."""
    ours, theirs = tensors(found), tensors(wanted)
    return len(ours) == len(theirs) and all(_is_alike(a, b, is_half) for a, b in zip(ours, theirs))


def _is_alike(found: Tensor, wanted: Tensor, is_half: bool) -> bool:
    if found.shape != wanted.shape or not (wanted.is_floating_point() and wanted.numel()):
        return torch.equal(found, wanted)
    is_half = is_half or wanted.element_size() < 4 or torch.is_autocast_enabled(wanted.device.type)
    share = _HALF if is_half else _ON_A_GPU if wanted.is_cuda else _EXACT
    largest = float(wanted.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found.float(), wanted.float(), 0, share * largest, equal_nan=True)
