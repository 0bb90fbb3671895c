"""Whether frozen modules are still as they were, down to the values of their weights."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainsweep.runtime.model_state import ModelState
from trainsweep.runtime.values import sums_of

_is_untouched: Any = getattr(torch._C, "_is_cow_tensor", lambda _: False)


class FrozenState(ModelState):
    """A write through `.data`, as a moving average makes, raises no tensor's version.

    So the weights are summed. To spare a CPU that, they are marked as copy-on-write between two
    calls, which copies nothing. Any write by torch takes the mark away, and only then are they
    summed. Memory that NumPy shares gets no mark, and torch shows that by refusing to resize it.
    """

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__(list(parts))
        self._sums = weight_sums(self._tensors)

    def _read(self) -> list[Any]:
        return [tensor.requires_grad for tensor in self._tensors]

    def have_weights_moved(self) -> bool:
        if all(map(_is_untouched, self._tensors)):
            return False
        touched = [n for n, tensor in enumerate(self._tensors) if not _is_untouched(tensor)]
        return weight_sums([self._tensors[n] for n in touched]) != [self._sums[n] for n in touched]

    def mark(self) -> None:
        for tensor in (own for own in self._tensors if own.is_cpu and not _is_untouched(own)):
            if tensor.untyped_storage().resizable():
                with contextlib.suppress(RuntimeError, AttributeError):  # not torch's own memory
                    torch._lazy_clone(tensor.detach())

    def unmark(self) -> None:
        """Before they are computed with, since some kernels refuse marked tensors."""
        for tensor in self._tensors:
            tensor.data_ptr()


def weight_sums(weights: Sequence[Tensor]) -> list[Any]:
    """A number or a few for each, which change with any of its values."""
    flat = [own.detach().reshape(-1) for own in weights]
    if not (flat and all(own.is_cuda and own.device == flat[0].device for own in flat)):
        return [sums_of(own.contiguous().view(torch.uint8)) for own in flat]
    words = (own.view(torch.int16 if own.element_size() > 1 else torch.uint8) for own in flat)
    return torch.stack([own.sum() for own in words]).tolist()  # one wait for them all
