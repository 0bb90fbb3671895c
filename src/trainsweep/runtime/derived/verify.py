"""Compares a derivation with the data set that it came from, with the random draws pinned."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from trainsweep.runtime.batches import digest, leaves
from trainsweep.runtime.derived.raw import DOES_MORE, RETURN_AS_IS
from trainsweep.runtime.derived.refusal import refuse

# Both ends show all the padding, and each side of every flip.
_FRACTIONS = (0.0, 0.4, 0.9999)


class PinnedDraws(TorchFunctionMode):
    """Makes `torch.rand` and `torch.randint` give the value at this fraction of their range."""

    def __init__(self, fraction: float) -> None:
        super().__init__()
        self.fraction = fraction

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.rand:
            result.fill_(self.fraction)
        elif func is torch.randint:
            low, high = [0, *(bound for bound in args if isinstance(bound, int))][-2:]
            result.fill_(low + int(self.fraction * (high - low)))
        return result


def require_same(dataset: Any, raw: Any, transform: Callable[[Any], Any], index: int) -> None:
    """Refuse unless the raw sample, transformed as a batch, is the data set's own sample."""
    read_many = getattr(dataset, "__getitems__", None)  # a DataLoader prefers it
    batch = default_collate([raw[index]])
    for fraction in _FRACTIONS:
        with PinnedDraws(fraction):
            wanted = read_many([index]) if read_many else [dataset[index]]
            got = leaves(transform(batch))
        fields = leaves(default_collate(wanted))
        if len(got) != len(fields) or not all(map(_same, got, fields)):
            refuse(
                f"sample {index} comes out differently in a batch, perhaps because {DOES_MORE}",
                RETURN_AS_IS,
            )


def _same(got: Any, wanted: Any) -> bool:
    if not (isinstance(got, Tensor) and isinstance(wanted, Tensor)):
        return digest(got) == digest(wanted)
    alike = (got.shape, got.dtype, got.device) == (wanted.shape, wanted.dtype, wanted.device)
    return alike and torch.allclose(got, wanted, rtol=1e-6, atol=1e-6, equal_nan=True)
