"""Standing in for a script's model: a call is replayed only if a graph gives what the call would.

All else runs as it is: validation, an odd batch, and a call whose predecessor still awaits its
backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import leaves, tensors
from trainsweep.runtime.graphed_passes import GraphedPasses
from trainsweep.runtime.model_state import ModelState

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_CALLS_TO_CHANGE_OVER = 8  # in a row, of another kind than the graph's
_MOST_EARLY_WATCHES = 4  # then its shapes vary, and watching would only slow it
_FEW_REPLAYS, _MOST_SHORT_LIVES = 20, 3


class GraphedCall:
    def __init__(self, call: Callable[..., Any], give_up: Callable[[str], Any]) -> None:
        self._call, self._give_up = call, give_up
        self.replays = 0
        self._is_off = False
        self._passes: GraphedPasses | None = None
        self._graphs_kind: Any = None
        self._last_kind: Any = None
        self._watched_kind: Any = None
        self._in_a_row = self._short_lives = self._watches = 0
        self._used: set[int] = set()
        """The results of the last watched call that the script's backward pass reached."""

    def __call__(self, model: nn.Module, /, *arguments: Any, **options: Any) -> Any:
        given = arguments, options
        if self._is_off or not (torch.is_grad_enabled() and torch.cuda.is_initialized()):
            return self._call(model, *arguments, **options)
        try:
            passes = self._passes_for(model, given)
        except Unsupported as refusal:
            self._turn_off(str(refusal))
            passes = None
        if passes is not None:
            self.replays += 1
            return passes.replay(given)
        if self._is_off or self._last_kind == self._graphs_kind or self._calls_to_go() != 1:
            return self._call(model, *arguments, **options)
        return self._watched(model, given)

    def _calls_to_go(self) -> int:
        """Until this kind of call is captured."""
        is_early = self._passes is None and self._watches < _MOST_EARLY_WATCHES
        return (2 if is_early else _CALLS_TO_CHANGE_OVER) - self._in_a_row

    def _turn_off(self, reason: str) -> None:
        self._is_off, self._passes = True, None
        self._give_up(reason)

    def _passes_for(self, model: nn.Module, given: Any) -> GraphedPasses | None:
        kind = _kind_of(model, given)
        self._in_a_row = self._in_a_row + 1 if kind == self._last_kind else 1
        self._last_kind = kind
        if (passes := self._passes) is not None and kind == self._graphs_kind:
            if passes.is_in_use():
                return None
            if not passes.is_stale():
                return passes
            self._short_lives = self._short_lives + 1 if passes.replays < _FEW_REPLAYS else 0
            if self._short_lives >= _MOST_SHORT_LIVES:
                raise Unsupported("What the model's call depends on changes every few steps.")
            self._passes, self._graphs_kind, self._in_a_row = None, None, 1
            return None
        if self._in_a_row < 2 or kind != self._watched_kind or not self._used:
            return None
        self._passes, self._watched_kind, self._watches = None, None, 0
        self._passes, self._graphs_kind = GraphedPasses(model, self._call, given, self._used), kind
        return self._passes

    def _watched(self, model: nn.Module, given: Any) -> Any:
        """A plain call, which shows the results that are trained on, and any work on the host."""
        state, used = ModelState(model), set[int]()
        self._used, self._watched_kind, self._watches = used, self._last_kind, self._watches + 1
        with state.noting_host_work() as work:
            result = self._call(model, *given[0], **given[1])
        if work:
            self._turn_off(f"A replay would leave out that the model's call {work[0]}.")
        for number, tensor in enumerate(tensors(result)):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(partial(_note_use, used, number, tensor.output_nr))
        return result


def _note_use(used: set[int], number: int, place: int, gradients: Any) -> None:
    if gradients[place] is not None:
        used.add(number)


def _kind_of(model: nn.Module, given: Any) -> Any:
    """All about a call that a graph fixes."""
    kind: list[Any] = [model.training, len(given[0]), *given[1]]
    kind += [torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")]
    for leaf in leaves(given):
        if type(leaf) is Tensor and leaf.is_cuda and leaf.layout is torch.strided:
            kind += [leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad]
        elif type(leaf) in _PLAIN:
            kind += [type(leaf), leaf]
        else:
            what = "a tensor on the host" if type(leaf) is Tensor else f"a {type(leaf).__name__}"
            raise Unsupported(f"The model is given {what}, which a replay could not read.")
    return kind
