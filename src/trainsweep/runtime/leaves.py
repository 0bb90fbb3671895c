"""What a backward pass would run, and the tensors that it would give a gradient."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def nodes_beneath(results: Iterable[Tensor]) -> list[Any]:
    found: list[Any] = [result.grad_fn for result in results if result.grad_fn is not None]
    seen = set(found)
    for node in found:
        for below, _ in node.next_functions:
            if below is not None and below not in seen:
                seen.add(below)
                found.append(below)
    return found


def leaves_among(nodes: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]
