"""All on the host that a model's call depends on or does, which a CUDA graph would freeze."""

from __future__ import annotations

import contextlib
import operator
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainsweep.runtime.places import is_users
from trainsweep.runtime.randomness import drawn_from, generator_states
from trainsweep.runtime.state import State

_GLOBAL_HOOKS = [
    v for k, v in vars(nn.modules.module).items() if k.endswith("_hooks") and "global" in k
]
_OF_THE_HOST: dict[Any, str] = {
    **dict.fromkeys((time.time, time.perf_counter, time.monotonic), "reads the clock"),
    print: "prints",
}
_ADDRESS, _TRAINS = Tensor.data_ptr, operator.attrgetter("requires_grad")


class ModelState:
    def __init__(self, model: nn.Module, host_inputs: Sequence[Tensor] = ()) -> None:
        """A graph reads a tensor on the GPU as it then is, so only its place must stay."""
        self._state = State(model, _GLOBAL_HOOKS, by_identity=(Tensor,))
        self._tensors = [t for t in self._state.unopened if t.layout is torch.strided]
        self._host_inputs = host_inputs
        self._marks = self._read()

    def changed(self) -> bool:
        return self._read() != self._marks or self._state.changed()

    def _read(self) -> list[Any]:
        values = [tensor.tolist() for tensor in self._host_inputs]
        return [*map(_ADDRESS, self._tensors), *map(_TRAINS, self._tensors), *values]

    @contextlib.contextmanager
    def noting_host_work(self) -> Iterator[list[str]]:
        """Fills a list with what the block did on the host. Each completes 'the call ...'."""
        work, generators, earlier = list[str](), generator_states(), sys.getprofile()

        def note(frame: Any, event: str, called: Any) -> None:
            if event == "c_call" and is_users(frame.f_code.co_filename):
                work.extend(words for own, words in _OF_THE_HOST.items() if own is called)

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
