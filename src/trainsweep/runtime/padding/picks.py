"""Noticing a model that picks among a row's columns, or among ways through its own code.

Either may use the padding in some batches only, which comparing one batch would miss.
"""

from __future__ import annotations

import linecache
import sys
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainsweep.runtime.batches import tensors
from trainsweep.runtime.padding.masks import MASKED
from trainsweep.runtime.places import is_users

_EXTREMES = ("max", "min", "amax", "amin", "aminmax", "argmax", "argmin")
_PLACE_OF_DIM = {"topk": 2, "kthvalue": 2, "quantile": 2, "sort": 1, "median": 1, "mode": 1}


class Picks(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[str, int]] = []
        """Each function, with the number of values that it chose from."""
        self.unmasked: set[int] = set()
        """The places in `made` of those that could choose any."""
        self.branches = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = getattr(func, "__name__", ""), kwargs or {}
        result, given = func(*args, **options), [*args, options.get("input")][0]
        self.branches |= name == "__bool__" and _is_users_condition()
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


def _is_users_condition() -> bool:
    """Whether the user's own line asks, and for more than an assertion."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return is_users(file) and not linecache.getline(file, frame.f_lineno).lstrip().startswith(
        "assert"
    )
