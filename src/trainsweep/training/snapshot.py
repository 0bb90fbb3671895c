"""What Python holds of a model, which neither a graph's replay nor a replica's step keeps up."""

from collections.abc import Iterator
from typing import Any

from torch import Generator, Tensor, nn
from torch.optim import Optimizer

from trainsweep.runtime.state import State
from trainsweep.training.workload import Workload

OTHER_STATE = "a variable, list or object that the loss or the model uses"


def step_state(workload: Workload) -> State:
    """All that the step's Python code can reach. Tensors are left to the trace of the step."""
    roots = workload.loss, workload.batch_transform, workload.model
    return State(*roots, ignored=(Tensor, Generator))


class Snapshot:
    """A model's plain attributes, which tensors it holds, and an optimizer's options."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None = None, step: State | None = None
    ) -> None:
        self._model, self._optimizer, self._step = model, optimizer, step
        self._kept = dict(self._values())  # so that no other tensor takes the id of one
        self._marks = {name: _mark(value) for name, value in self._kept.items()}

    def changed(self) -> str | None:
        """The name of something that has changed since."""
        for name, value in self._values():
            if name in self._marks and self._marks[name] != _mark(value):
                return name
        return OTHER_STATE if self._step and self._step.changed() else None

    def _values(self) -> Iterator[tuple[str, Any]]:
        for path, module in self._model.named_modules(prefix="model"):
            for key, value in vars(module).items():
                if type(value) in (bool, int, float, str):
                    yield f"{path}.{key}", value
        yield from self._model.named_parameters(prefix="model")
        yield from self._model.named_buffers(prefix="model")
        for number, group in enumerate(self._optimizer.param_groups if self._optimizer else ()):
            for key, value in group.items():
                if isinstance(value, int | float | tuple | Tensor):
                    yield f"the optimizer's {key} (group {number})", value


def _mark(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_mark, value))
    return (id(value), value.requires_grad) if isinstance(value, Tensor) else repr(value)
