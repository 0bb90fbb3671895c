"""A workload's layers, with the shapes that its own data gives them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torchinfo
from torch import Tensor, nn

from trainsweep.training.objective import Objective


@dataclass(frozen=True)
class Layer:
    depth: int
    name: str
    kind: str
    output_shape: tuple[int, ...] | None
    parameters: int
    """Those of the layers inside it too."""


class _OnOneBatch(nn.Module):
    """torchinfo passes tensors, and a batch may be anything."""

    def __init__(self, objective: Objective, batch: Any) -> None:
        super().__init__()
        self.model = objective.model
        self._run: Callable[[], Tensor] = lambda: objective(batch)

    def forward(self, _: Tensor) -> Tensor:
        return self._run()


def describe_layers(objective: Objective, batch: Any, depth: int) -> list[Layer]:
    summary = torchinfo.summary(
        _OnOneBatch(objective, batch), input_data=torch.zeros(1), depth=depth + 1, verbose=0
    )
    return [
        Layer(
            depth=layer.depth - 1,
            name=layer.var_name,
            kind=layer.class_name,
            output_shape=tuple(layer.output_size) if layer.executed and layer.output_size else None,
            parameters=sum(parameter.numel() for parameter in layer.module.parameters()),
        )
        for layer in summary.summary_list
        if 1 <= layer.depth <= depth + 1
    ]
