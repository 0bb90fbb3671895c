"""Running a model's convolutions in channels-last, where nothing outside its call can tell.

A convolution takes that layout from its input alone, so the weights keep theirs. Within the call,
two things can tell: `.view()`, and random numbers, which fill a tensor in the order of its memory.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from trainsweep.runtime.batches import map_results, tensors

VIEW_FAILS = (
    "With channels_last, .view() cannot flatten an activation. Use torch.flatten or .reshape."
)
_DRAWS = "the model draws a random number for each value of a feature map, in the order of memory"
_KEEPS = "the model keeps a feature map, which would have the other layout"
_on_failed_view: list[Callable[[str], Any]] = []


def count_convolutions(models: Sequence[nn.Module], dimensions: Sequence[int]) -> int:
    """Those with so many dimensions. A layer of the user's own is known by its weight's shape."""
    count = 0
    for layer in (layer for model in models for layer in model.modules()):
        weights = [p for p in layer.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
        ranks = {weight.dim() - 2 for weight in weights if weight.dim() > 3}
        if isinstance(layer, nn.modules.conv._ConvNd):
            ranks = {len(layer.kernel_size)}
        count += not ranks.isdisjoint(dimensions)
    return count


def has_channels_last_weights(models: Sequence[nn.Module]) -> bool:
    """A 1 × 1 kernel or a single channel fits both layouts."""
    weights = (p for model in models for p in model.parameters() if not nn.parameter.is_lazy(p))
    telling = [w for w in weights if w.dim() == 4 and w.shape[1] > 1 and w.shape[2:].numel() > 1]
    return bool(telling) and all(weight.stride(1) == 1 for weight in telling)


class LaidOutCall:
    """Stands in for a model's call. The first in each mode runs as it is, and is watched."""

    def __init__(
        self,
        call: Callable[..., Any],
        *,
        allows: Callable[[str], bool],
        give_up: Callable[[str], Any],
        is_on: Callable[[], bool],
        is_script: bool,
    ) -> None:
        self.converted = False
        self._call, self._allows, self._is_on = call, allows, is_on
        self._watched_modes: set[bool] = set()
        self._watch: _DrawWatch | None = None
        self._reorders = True
        self._own: dict[str, Any] = {}
        self._ours = {name: self._converting(name) for name in ("conv2d", "conv_transpose2d")}
        self._ours["dropout"] = self._dropout
        if is_script:  # a workload's case is skipped by the error itself
            _survive_views(give_up)

    def __call__(self, model: Any, /, *arguments: Any, **options: Any) -> Any:
        if not self._is_on():
            return self._call(model, *arguments, **options)
        names = vars(functional)
        self._own.update({name: names[name] for name in self._ours})
        names.update(self._ours)
        vars(torch).update(_DRAWS_IN_ORDER if model.training in self._watched_modes else {})
        try:
            if model.training not in self._watched_modes:
                return self._watched(model, *arguments, **options)
            return map_results(self._call(model, *arguments, **options), _in_usual_layout)
        finally:
            names.update(self._own)
            vars(torch).update(_OWN_DRAWS)

    def _watched(self, model: Any, /, *arguments: Any, **options: Any) -> Any:
        self._watched_modes.add(model.training)
        self._watch = watch = _DrawWatch()
        eagerly: Any = contextlib.nullcontext()
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            eagerly = torch.compiler.set_stance("force_eager")
        try:
            with eagerly, watch:
                return self._call(model, *arguments, **options)
        finally:
            self._watch = None
            if watch.draws_by_layout:
                self._allows(_DRAWS)
            if watch.is_kept_by(model):
                self._allows(_KEEPS)

    def _converting(self, name: str) -> Callable[..., Any]:
        def converting(input: Tensor, *arguments: Any, **options: Any) -> Any:
            if self._watch is None and input.dim() == 4:
                self.converted = True
                input = input.to(memory_format=torch.channels_last)
            return self._own[name](input, *arguments, **options)

        return converting

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        """Draws in the usual order, if the watched call's dropout had inputs in that order."""
        own, watch = self._own["dropout"], self._watch
        if watch is not None:
            self._reorders &= input.is_contiguous()
            watch.is_paused = self._reorders
            result = own(input, p, training, inplace)
            watch.draws_by_layout |= not self._reorders and bool(training and p)
            watch.is_paused = False
            return result
        if not (training and p and self._reorders) or input.is_contiguous():
            return own(input, p, training, inplace)
        result = own(input.contiguous(), p, training)
        return input.copy_(result) if inplace else result


def _in_usual_layout(result: Tensor) -> Tensor:
    is_ours = result.dim() == 4 and result.is_contiguous(memory_format=torch.channels_last)
    return result.contiguous() if is_ours else result


def _in_usual_order(draw: Callable[..., Any]) -> Callable[..., Any]:
    """For noise that begins after the watched call."""
    return lambda input, *rest, **options: draw(_in_usual_layout(input), *rest, **options)


_OWN_DRAWS = {
    n: getattr(torch, n) for n in ("rand_like", "randn_like", "randint_like", "bernoulli")
}
_DRAWS_IN_ORDER = {name: _in_usual_order(draw) for name, draw in _OWN_DRAWS.items()}


class _DrawWatch(TorchDispatchMode):
    """Notes random numbers that are drawn for a tensor which has its layout from a convolution."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws_by_layout = self.is_paused = False
        self._maps = WeakIdKeyDictionary()

    def is_kept_by(self, model: nn.Module) -> bool:
        """Whether an attribute holds one of the feature maps."""
        held = (value for module in model.modules() for value in vars(module).values())
        inner = (v.values() if type(v) is dict else v if type(v) is list else [v] for v in held)
        kept = (item for items in inner for item in items if isinstance(item, Tensor))
        return any(tensor.dim() == 4 and tensor in self._maps for tensor in kept)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        maps = [given for given in tensors(args) if given in self._maps]
        if name.endswith("mm") or "attention" in name:  # their results have a layout of their own
            return result
        if torch.Tag.nondeterministic_seeded in func.tags and not self.is_paused:
            self.draws_by_layout |= any(sum(n > 1 for n in t.shape[1:]) > 1 for t in maps)
        if "convolution" in name or (maps and not name.startswith("new_")):
            for made in tensors(result):
                self._maps[made] = True
        return result


def _survive_views(give_up: Callable[[str], Any]) -> None:
    """Make a `.view()` that the layout breaks give its values all the same, and report it."""
    _on_failed_view.append(give_up)
    if len(_on_failed_view) > 1:
        return
    own = Tensor.view

    @functools.wraps(own)
    def view(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        try:
            return own(tensor, *arguments, **options)
        except RuntimeError as error:
            if "stride" not in str(error):
                raise
        for report in _on_failed_view:
            report(VIEW_FAILS)
        return own(tensor.contiguous(), *arguments, **options)

    Tensor.view = view  # type: ignore[assignment,method-assign]
