"""The tensors that a backward pass would give a gradient."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def leaves_beneath(results: Iterable[Tensor]) -> list[Tensor]:
    pending: list[Any] = [result.grad_fn for result in results if result.grad_fn is not None]
    seen, found = set(pending), []
    for node in pending:
        if (leaf := getattr(node, "variable", None)) is not None:
            found.append(leaf)
        for below, _ in node.next_functions:
            if below is not None and below not in seen:
                seen.add(below)
                pending.append(below)
    return found
