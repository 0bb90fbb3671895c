"""Raising at a NaN in a backward pass, for a script whose anomaly detection is left off."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trainsweep.runtime.places import statements_around, users_frames

_CATCH_IT = {"RuntimeError", "Exception", "BaseException"}


@contextlib.contextmanager
def stopping_at_nan(optimizers: Sequence[Any]) -> Iterator[None]:
    """Around a backward pass. One look at the gradients will do, unless the error is caught.

    Then it decides which batches are skipped, so even a NaN that reaches no weight must raise.
    """
    if not _goes_on_after_an_error():
        yield
        _raise_on_nan(optimizers)
        return
    torch._C.set_anomaly_enabled(True, True)
    try:
        yield
    finally:
        torch._C.set_anomaly_enabled(False, True)


def _raise_on_nan(optimizers: Sequence[Any]) -> None:
    weights = (
        own
        for optimizer in optimizers
        for group in optimizer.param_groups
        for own in group["params"]
    )
    sums = [own.grad.sum() for own in weights if own.grad is not None]
    if sums and torch.stack([own.to(sums[0].device) for own in sums]).isnan().any():
        raise RuntimeError(
            "The backward pass returned nan values. To see where, run without drop_leftovers."
        )


def _goes_on_after_an_error() -> bool:
    """Whether a `try` would take a RuntimeError here, other than one around all the loops."""
    around = "".join(_around(own.f_code.co_filename, own.f_lineno) for own in users_frames())
    inside, handler, outside = around.partition("try")
    return bool(handler) and ("loop" in outside or "loop" not in inside)


@functools.cache
def _around(file: str, line: int) -> str:
    """The loops and handlers around a line, innermost first. Unknown source may have both."""
    try:
        holders = statements_around(file, line)
    except SyntaxError:
        holders = []
    return "".join(map(_kind_of, holders)) if holders else "try loop"


def _kind_of(node: ast.stmt) -> str:
    if isinstance(node, (ast.For, ast.While)):
        return "loop"
    if isinstance(node, ast.Try):
        errors = [handler.type or ast.Name("Exception") for handler in node.handlers]
    else:  # as in `with suppress(RuntimeError)`
        errors = [item.context_expr for item in getattr(node, "items", ())]
    names = {getattr(part, "id", None) for own in errors for part in ast.walk(own)}
    return "try" if names & _CATCH_IT else ""
