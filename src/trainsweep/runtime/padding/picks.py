"""Noticing a model that picks among a row's columns, where the padding may be picked.

That happens in some batches only, so comparing the results of one batch would miss it.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainsweep.runtime.batches import tensors
from trainsweep.runtime.padding.masks import MASKED

_EXTREMES = ("max", "min", "amax", "amin", "aminmax", "argmax", "argmin")
_PLACE_OF_DIM = {"topk": 2, "kthvalue": 2, "quantile": 2, "sort": 1, "median": 1, "mode": 1}


class Picks(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[str, int]] = []
        """Each function, with the number of values that it chose from."""
        self.unmasked: set[int] = set()
        """The places in `made` of those that could choose any."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = getattr(func, "__name__", ""), kwargs or {}
        result, given = func(*args, **options), [*args, options.get("input")][0]
        if not (
            isinstance(given, Tensor)
            and (name in (*_EXTREMES, *_PLACE_OF_DIM) or "max_pool" in name)
        ):
            return result
        if not (given.dim() and given.numel() and given.is_floating_point()):
            return result
        if name in _PLACE_OF_DIM:
            along = [*args[_PLACE_OF_DIM[name] :], options.get("dim")][0]
            count, is_masked = given.shape[-1 if along is None else along], False
        else:
            count = given.numel() // tensors(result)[0].numel()
            is_masked = bool(given.abs().max() >= -MASKED)
        self.unmasked |= set() if is_masked else {len(self.made)}
        self.made.append((name, count))
        return result

    def among_padding(self, short: Picks) -> str | None:
        """The first function that had more to choose from than for the batch without padding."""
        pairs = enumerate(zip(self.made, short.made))
        return next(
            (own[0] for n, (own, other) in pairs if own != other and n in self.unmasked), None
        )
