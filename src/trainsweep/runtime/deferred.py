"""A tensor that is computed only if something uses it."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from trainsweep.runtime.batches import map_leaves


class Deferred(Tensor):
    value: Any = None
    on_use: Callable[[Any], Tensor]
    """Given this tensor, it computes the real one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments, options = computed((args, kwargs or {}))
        return func(*arguments, **options)


def deferred(on_use: Callable[[Any], Tensor]) -> Any:
    made = torch.empty(0).as_subclass(Deferred)
    made.on_use = on_use
    return made


def computed(values: Any) -> Any:
    def value_of(own: Any) -> Any:
        if type(own) is Deferred and own.value is None:
            own.value = own.on_use(own)
        return own.value if type(own) is Deferred else own

    return map_leaves(values, value_of)
