"""A workload's layers, with the shapes that its own data gives them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torchinfo
from torch import Tensor, nn
from torchinfo.layer_info import LayerInfo

from trainsweep.plan.settings import Settings
from trainsweep.training.flops import Flops, count_flops, example_batch
from trainsweep.training.objective import Objective
from trainsweep.training.preparation import place_model
from trainsweep.training.workload import Workload


@dataclass(frozen=True)
class Layer:
    depth: int
    name: str
    kind: str
    output_shape: tuple[int, ...] | None
    parameters: int
    """Those of the layers inside it too."""


class _OnOneBatch(nn.Module):
    """The loss of one fixed batch as a module, since torchinfo can pass only tensors."""

    def __init__(self, objective: Objective, batch: Any) -> None:
        super().__init__()
        self.model = objective.model
        self._run: Callable[[], Tensor] = lambda: objective(batch)

    def forward(self, _: Tensor) -> Tensor:
        return self._run()


def describe_model(
    workload: Workload, device: torch.device, depth: int
) -> tuple[int, Flops | None, list[Layer]]:
    """Run a few samples through the model. Returns their number, the FLOPs and the layers."""
    place_model(workload.model, Settings(), device)
    objective = Objective(workload, Settings(), device)
    samples, batch = example_batch(workload, 2, device)  # the fewest that BatchNorm trains on
    flops = count_flops(objective, batch, samples)
    summary = torchinfo.summary(
        _OnOneBatch(objective, batch), input_data=torch.zeros(1), depth=depth + 1, verbose=0
    )
    shown = [layer for layer in summary.summary_list if 1 <= layer.depth <= depth + 1]
    return samples, flops, [_layer(layer) for layer in shown]


def _layer(info: LayerInfo) -> Layer:
    shape = tuple(info.output_size) if info.executed and info.output_size else None
    parameters = sum(parameter.numel() for parameter in info.module.parameters())
    return Layer(info.depth - 1, info.var_name, info.class_name, shape, parameters)
