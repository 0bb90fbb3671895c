"""Turning dropout off for a check: its mask depends on the layout and on how a batch is split."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch import Tensor, nn

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


def zero_dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str, float]]:
    """Attention and RNNs keep theirs as an attribute, or read a layer's. Returns what each was."""
    own = ((module, *item) for module in model.modules() for item in vars(module).items())
    rates = [(m, name, value) for m, name, value in own if "drop" in name and type(value) is float]
    rates += [(m, "p", m.p) for m in model.modules() if isinstance(m, nn.Dropout)]
    for module, name, _ in rates:
        setattr(module, name, 0.0)
    return rates


def without_dropout_calls() -> AbstractContextManager[Any]:
    return mock.patch.multiple(nn.functional, **dict.fromkeys(_DROPOUTS, _unchanged))  # type: ignore[call-overload,no-any-return]


def _unchanged(input: Tensor, *_: Any, **__: Any) -> Tensor:
    return input
