"""All on the host that a model's call depends on or does, which a CUDA graph would freeze."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainsweep.runtime.chance import CLOCKS
from trainsweep.runtime.places import is_users
from trainsweep.runtime.randomness import default_generator, drawn_from, generator_states
from trainsweep.runtime.state import State

_GLOBAL_HOOKS = [
    v for k, v in vars(nn.modules.module).items() if k.endswith("_hooks") and "global" in k
]
_OF_THE_HOST: dict[Any, str] = {
    **dict.fromkeys(CLOCKS, "reads the clock"),
    print: "prints",
}
# A model may hold these, and they change in every step. A call that uses none can ignore them.
_BOOKKEEPERS = ("lightning.pytorch:Trainer", "pytorch_lightning:Trainer", "torchmetrics:Metric")
_BOOKKEEPING_PACKAGES = ("lightning", "pytorch_lightning", "torchmetrics")
_ADDRESS, _TRAINS = Tensor.data_ptr, operator.attrgetter("requires_grad")


class ModelState:
    def __init__(self, model: Any, host_inputs: Sequence[Tensor] = ()) -> None:
        """A graph reads a tensor on the GPU as it then is, so only its place must stay."""
        self._state = State(model, _GLOBAL_HOOKS, by_identity=(Tensor, *_bookkeepers()))
        held = (item for item in self._state.unopened if isinstance(item, Tensor))
        self._tensors = [tensor for tensor in held if tensor.layout is torch.strided]
        self._host_inputs = host_inputs
        self._marks = self._read()

    def changed(self) -> bool:
        return self._read() != self._marks or self._state.changed()

    def _read(self) -> list[Any]:
        values = [tensor.tolist() for tensor in self._host_inputs]
        return [*map(_ADDRESS, self._tensors), *map(_TRAINS, self._tensors), *values]

    def undo(self) -> None:
        """Put back its attributes."""
        if self._state.changed():
            self._state.undo()

    @contextlib.contextmanager
    def noting_host_work(self) -> Iterator[list[str]]:
        """Fills a list with what the block did on the host. Each completes 'the call ...'."""
        work, generators, earlier = list[str](), generator_states(), sys.getprofile()

        def note(frame: Any, event: str, called: Any) -> None:
            if event == "c_call" and is_users(frame.f_code.co_filename):
                work.extend(words for own, words in _OF_THE_HOST.items() if own is called)
            elif event == "call":
                module = frame.f_globals.get("__name__", "").partition(".")[0]
                work.extend([f"uses {module}"] * (module in _BOOKKEEPING_PACKAGES))

        if earlier is None:
            sys.setprofile(note)
        try:
            yield work
        finally:
            if earlier is None:
                sys.setprofile(None)
        work += [f"draws from {name}'s generator on the host" for name in drawn_from(generators)]
        work += [f"depends on {self._state.unbounded}"] * bool(self._state.unbounded)
        work += ["changes an attribute, a variable or a list"] * self.changed()


def _bookkeepers() -> list[type]:
    places = (name.split(":") for name in _BOOKKEEPERS)
    return [getattr(sys.modules[module], name) for module, name in places if module in sys.modules]


def keep_for_undo(model: nn.Module) -> Callable[[], None]:
    """Return what puts back the model's buffers and its device's generator."""
    generator = default_generator(next(model.parameters()).device)
    ready = (own for own in model.buffers() if not nn.parameter.is_lazy(own))
    draws, buffers = generator.get_state(), [(own, own.clone()) for own in ready]

    def undo() -> None:
        generator.set_state(draws)
        for buffer, values in buffers:
            buffer.data.copy_(values)

    return undo
