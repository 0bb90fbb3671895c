"""Checks that replaying a step trains as running it does."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import tensors
from trainsweep.runtime.randomness import default_generator, drawn_from, generator_states
from trainsweep.runtime.step_trace import StepTrace
from trainsweep.training.learner import Learner

_ON_DEVICE = "Keep it in a tensor on the device and change it in place"
_IN_PLACE = "Change it in place (copy_, lerp_)"
_UPDATES = 2
# Kernels that add with atomics round differently each time, and Adam amplifies that where a
# gradient is near zero. What a graph leaves out moves these by far more.
_LOSS_TOLERANCE = 0.02
_WEIGHT_TOLERANCE = 0.2  # of the distance that the weights moved


def options_of(optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's options that a capture turns into constants."""
    return {
        f"the optimizer's {key} (group {number})": value
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if isinstance(value, int | float | tuple) and not tensors(value)
    }


@contextlib.contextmanager
def host_side_unchanged(learner: Learner) -> Iterator[None]:
    """Refuse a step that changes numbers or generators on the host, as a replay cannot."""
    generators, before = generator_states(), _host_numbers(learner)
    yield
    if drawn := drawn_from(generators):
        raise frozen(
            f"the random numbers that the step draws from {drawn[0]} on the host",
            "Draw them on the device, as in torch.rand((), device=x.device)",
        )
    for name, value in _host_numbers(learner).items():
        if name in before and repr(before[name]) != repr(value):
            raise frozen(f"{name}, which each step changes in Python", _ON_DEVICE)


def _host_numbers(learner: Learner) -> dict[str, Any]:
    numbers = options_of(learner.optimizer)
    for path, module in learner.workload.model.named_modules(prefix="model"):
        numbers |= {f"{path}.{k}": v for k, v in vars(module).items() if type(v) in (int, float)}
    for state in learner.optimizer.state.values():
        for key, value in state.items():
            on_host = isinstance(value, Tensor) and value.device != learner.device
            if isinstance(value, int | float) or (on_host and value.numel() == 1):
                numbers[f"the optimizer's {key}"] = float(value)
    return numbers


Step = Callable[[bool], Tensor]
"""Runs one batch and, if told to, the update."""


class ReplayCheck:
    """Runs a few updates eagerly and later by replay, from one state, which it then restores.

    `one_update` takes a way to run a batch, and runs an update's batches with it.
    """

    def __init__(self, learner: Learner, one_update: Callable[[Step], Tensor], eager: Step) -> None:
        self._learner, self._one_update = learner, one_update
        model, optimizer = learner.workload.model, learner.optimizer
        self._weights = [p for group in optimizer.param_groups for p in group["params"]]
        self._state = {key: dict(state) for key, state in optimizer.state.items()}
        self._draws = default_generator(learner.device).get_state()
        self._trace = StepTrace()
        buffers = list(model.buffers())
        # Kernels from outside PyTorch change these unseen by the trace.
        self._trace.save([*self._weights, *buffers, *tensors(list(self._state.values()))])
        self._run_traced(eager)
        if any(a is not b for a, b in zip(model.buffers(), buffers, strict=False)):
            raise frozen("a buffer that each step replaces with a new tensor", _IN_PLACE)
        _require_fixed_work(self._trace)
        self.host_inputs = list(self._trace.host_inputs.values())
        """Tensors on the host whose values a graph turns into constants."""
        self.dropout_states = self._trace.dropout_states
        self._losses = [one_update(eager).item() for _ in range(_UPDATES)]
        self._expected = [_host_copy(weight) for weight in self._weights]
        self._restore()

    def require_same(self, replay: Step) -> None:
        losses = [self._one_update(replay).item() for _ in range(_UPDATES)]
        apart = self._distance_from_expected()
        self._restore()
        losses_differ = any(
            abs(got - wanted) > _LOSS_TOLERANCE * max(abs(wanted), 0.01)
            for got, wanted in zip(losses, self._losses, strict=True)
        )
        if losses_differ or apart > _WEIGHT_TOLERANCE * self._distance_from_expected():
            raise Unsupported(
                "The CUDA graph's first replays differ from eager steps (loss"
                f" {losses[-1]:.4g} against {self._losses[-1]:.4g}). The step depends on Python"
                " state, which a graph freezes. Keep it in tensors, or leave cuda_graph off."
            )

    def _run_traced(self, eager: Step) -> None:
        trace = self._trace

        def traced(update: bool) -> Tensor:
            trace.in_graph = True
            loss = eager(update)
            trace.in_graph = False
            return loss

        # Compiled code would hide its operators from the trace.
        with torch.compiler.set_stance("force_eager"), trace:
            for _ in range(_UPDATES):
                trace.updates.append([])
                self._one_update(traced)
        self._restore()

    def _distance_from_expected(self) -> float:
        return math.hypot(*map(_distance, self._expected, map(_host_copy, self._weights)))

    def _restore(self) -> None:
        self._trace.restore()
        # Where loss scaling skipped every update so far, the optimizer had no state yet.
        self._learner.optimizer.state.clear()
        self._learner.optimizer.state.update({k: dict(v) for k, v in self._state.items()})
        default_generator(self._learner.device).set_state(self._draws)


def require_unchanged(host_inputs: list[tuple[Tensor, int]]) -> None:
    """Refuse a replay once a host tensor that the step reads has left the given version."""
    if any(tensor._version != version for tensor, version in host_inputs):
        raise frozen("a tensor on the host that changes between steps", _ON_DEVICE)


def _require_fixed_work(trace: StepTrace) -> None:
    if trace.changes_host_tensor:
        raise frozen("a tensor on the host that each step changes", _ON_DEVICE)
    if trace.reads_replaced_tensor:
        raise frozen("a tensor that each step replaces with a new one", _ON_DEVICE)
    for first, second in itertools.zip_longest(*trace.updates):
        if first != second:
            name = (first or second)[0]
            raise frozen(f"Python state that changes each step's call of {name}", _ON_DEVICE)


def frozen(what: str, remedy: str) -> Unsupported:
    return Unsupported(f"A CUDA graph would freeze {what}. {remedy}, or leave cuda_graph off.")


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _distance(first: Tensor, second: Tensor) -> float:
    return float(torch.linalg.vector_norm(first - second))
