"""Checks that replaying a step trains as running it does."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainsweep.errors import Unsupported
from trainsweep.training.batches import tensors
from trainsweep.training.learner import Learner
from trainsweep.training.randomness import drawn_from, generator_states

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
    """A replay runs no Python, so a step must change nothing on the host."""
    generators = generator_states()
    if learner.device.type == "cpu":
        del generators["torch"]  # there it is the device's generator, which a replay advances
    before = _host_numbers(learner)
    yield
    if drawn := drawn_from(generators):
        raise Unsupported(
            f"A CUDA graph would freeze the random numbers that the step draws from {drawn[0]} on"
            " the host. Draw them on the device, as in torch.rand((), device=x.device), or leave"
            " cuda_graph off."
        )
    for name, value in _host_numbers(learner).items():
        if name in before and repr(before[name]) != repr(value):
            raise Unsupported(
                f"A CUDA graph would freeze {name}, which each step changes in Python. Keep it in"
                " a tensor on the device and change it in place, or leave cuda_graph off."
            )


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


class ReplayCheck:
    """Runs a few updates eagerly and later by replay, from one state, which it then restores.

    Its copies stay on the host: on the card they could be what makes a case run out of memory.
    """

    def __init__(self, learner: Learner, eager_update: Callable[[], Tensor]) -> None:
        self._learner = learner
        model = learner.workload.model
        self._weights = [p for p in model.parameters() if p.requires_grad]
        optimizer_state = tensors(list(learner.optimizer.state.values()))
        live = [*self._weights, *model.buffers(), *optimizer_state]
        self._saved = [(t, _host_copy(t)) for t in (*live, learner.skipped, learner.last_scale)]
        self._buffers = list(model.buffers())
        self._state = {key: dict(state) for key, state in learner.optimizer.state.items()}
        self._scaler = learner.scaler.state_dict() if learner.scaler else {}
        self._random = torch.cuda if learner.device.type == "cuda" else torch
        self._generator = self._random.get_rng_state()
        self._losses = [eager_update().item() for _ in range(_UPDATES)]
        self._expected = [_host_copy(weight) for weight in self._weights]
        if any(a is not b for a, b in zip(model.buffers(), self._buffers, strict=False)):
            raise Unsupported(
                "A CUDA graph would freeze a buffer that each step replaces with a new tensor."
                " Change it in place (copy_, lerp_), or leave cuda_graph off."
            )
        self._restore()

    def require_same(self, replayed_update: Callable[[], Tensor]) -> None:
        losses = [replayed_update().item() for _ in range(_UPDATES)]
        starts = (start for _, start in self._saved)
        moved = math.hypot(*map(_distance, self._expected, starts))
        apart = math.hypot(*map(_distance, self._expected, map(_host_copy, self._weights)))
        self._restore()
        losses_differ = any(
            abs(got - wanted) > _LOSS_TOLERANCE * max(abs(wanted), 0.01)
            for got, wanted in zip(losses, self._losses, strict=True)
        )
        if losses_differ or apart > _WEIGHT_TOLERANCE * moved:
            raise Unsupported(
                "The CUDA graph's first replays differ from eager steps (loss"
                f" {losses[-1]:.4g} against {self._losses[-1]:.4g}). The step depends on Python"
                " state, which a graph freezes. Keep it in tensors, or leave cuda_graph off."
            )

    @torch.no_grad()
    def _restore(self) -> None:
        """In place, since the graph holds these addresses."""
        for tensor, values in self._saved:
            tensor.copy_(values)
        # Where loss scaling skipped every update so far, the optimizer had no state yet.
        self._learner.optimizer.state.clear()
        self._learner.optimizer.state.update({k: dict(v) for k, v in self._state.items()})
        if self._learner.scaler is not None:
            self._learner.scaler.load_state_dict(self._scaler)
        self._random.set_rng_state(self._generator)


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _distance(first: Tensor, second: Tensor) -> float:
    return float(torch.linalg.vector_norm(first - second))
