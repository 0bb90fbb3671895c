"""Loss scaling for a script that has none, which stays within each of its backward passes.

Between them, every gradient has its true size. So the script may clip, accumulate or log them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainsweep.errors import Unsupported
from trainsweep.runtime.leaves import leaves_among, nodes_beneath
from trainsweep.runtime.places import is_users

_USUAL_SCALE, _LARGEST_SCALE, _SMALLEST_SCALE = 2.0**12, 2.0**36, 2.0**-16
_HEADROOM = 64  # between the first gradients and an overflow
_MOST_MEASURED_PASSES = 4
_PASSES_TO_GROW = 2000
_SEEN_SCALED = (
    "It has a hook on a gradient, a retain_grad or its own backward, which would see it scaled."
)


class LossScaler:
    def __init__(self) -> None:
        self.scale = _USUAL_SCALE
        self.passes = self.skips = 0
        self._looks = _looks_at_gradients()
        self._clean_passes, self._has_updated = 0, False
        self._overflowed: set[int] = set()
        """The ids of the weights whose next update is to be left out."""
        self._hidden: list[tuple[Tensor, Any]] = []

    def backward(
        self,
        backward: Callable[..., Any],
        weights: Sequence[Tensor],
        may_repeat: bool,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        **options: Any,
    ) -> None:
        """Stands in for `torch.autograd.backward`. Raises `Unsupported` before it does anything.

        `weights` are for those that a checkpoint hides from the graph until it is run.
        """
        roots = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        nodes = nodes_beneath(roots)
        leaves = list({id(leaf): leaf for leaf in (*leaves_among(nodes), *weights)}.values())
        self._require_scalable(leaves, create_graph)
        if _looks_at_gradients() != self._looks or any(map(_is_scripts, set(map(type, nodes)))):
            raise Unsupported(_SEEN_SCALED)
        if any(map(_has_scripts_hook, nodes)):
            raise Unsupported(_SEEN_SCALED)
        given = [grad_tensors] if isinstance(grad_tensors, Tensor) else grad_tensors
        seeds = [
            torch.ones_like(root) if seed is None else seed
            for root, seed in zip(roots, given or [None] * len(roots))
        ]

        def is_finite(scale: float, keeps_graph: bool | None) -> bool:
            _multiply(leaves, scale)  # by a power of two, which is exact
            try:
                scaled = [seed * scale for seed in seeds]
                backward(roots, scaled, retain_graph=keeps_graph, **options)
            finally:
                found = _multiply(leaves, 1 / scale)
            return not any(found)

        if may_repeat and not self._has_updated and self.passes < _MOST_MEASURED_PASSES:
            # Compiled code writes over what a second pass would need.
            is_compiled = any("Compiled" in type(node).__name__ for node in nodes)
            if not is_compiled:
                self._measure(leaves, lambda scale: is_finite(scale, True))
        self.passes += 1
        if is_finite(self.scale, retain_graph):
            self._clean_passes += 1
            if self._clean_passes % _PASSES_TO_GROW == 0:
                self.scale = min(2 * self.scale, _LARGEST_SCALE)
            return
        spoilt = [leaf for leaf in leaves if leaf.grad is not None]
        spoilt = [leaf for leaf in spoilt if not leaf.grad.isfinite().all()]  # type: ignore[union-attr]
        if not (self._has_updated and self._overflowed.issuperset(map(id, spoilt))):
            self.scale, self._clean_passes = self.scale / 4, 0
        self._overflowed.update(map(id, spoilt))
        if not self._has_updated:  # the script may have no optimizer, and update by hand
            torch._foreach_zero_([leaf.grad for leaf in spoilt if leaf.grad is not None])

    def before_update(self, optimizer: Any) -> None:
        """After an overflow, hide the gradients: an optimizer passes over weights without one."""
        self._has_updated = True
        if self._overflowed:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            if not self._overflowed.isdisjoint(map(id, weights)):
                self._overflowed.difference_update(map(id, weights))
                self.skips += 1
                for weight in weights:
                    self._hidden.append((weight, weight.grad))
                    weight.grad = None

    def after_update(self) -> None:
        while self._hidden:
            weight, gradient = self._hidden.pop()
            weight.grad = gradient

    def _require_scalable(self, leaves: Sequence[Tensor], create_graph: bool) -> None:
        if self.scale < _SMALLEST_SCALE:
            raise Unsupported("Its values overflow fp16, whatever the loss is scaled by.")
        if create_graph:
            raise Unsupported("Its backward pass has create_graph, which would keep the scale.")
        for leaf in leaves:
            if leaf._backward_hooks or getattr(leaf, "_post_accumulate_grad_hooks", None):
                raise Unsupported(_SEEN_SCALED)
            if leaf.dtype not in (torch.float32, torch.float64):
                raise Unsupported(f"A weight is {leaf.dtype}, which cannot hold a scaled gradient.")

    def _measure(self, leaves: Sequence[Tensor], is_finite: Callable[[float], bool]) -> None:
        """Find the scale by trying the pass, so that no first update is lost to finding it."""
        earlier = [leaf.grad for leaf in leaves]
        scale = self.scale * _HEADROOM if self.passes else _LARGEST_SCALE
        while scale > _SMALLEST_SCALE:
            for leaf in leaves:
                leaf.grad = None
            if is_finite(scale):
                break
            scale /= 16
        self.scale = scale / _HEADROOM
        for leaf, gradient in zip(leaves, earlier):
            leaf.grad = gradient


def _is_scripts(node: type) -> bool:
    """Whether this kind of node runs the script's code, which may clip or log what it is given."""
    function = getattr(node, "_forward_cls", None)
    code = getattr(getattr(function, "backward", None), "__code__", None)
    return "BackwardHook" in node.__name__ or bool(code and is_users(code.co_filename))


def _has_scripts_hook(node: Any) -> bool:
    """A node shows its hooks only through the handle of another."""
    for register in (node.register_prehook, node.register_hook):
        handle = register(_has_scripts_hook)
        handle.remove()
        for hook in (handle.hooks_dict_ref() or {}).values():
            module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if not module.startswith("trainsweep."):
                return True
    return False


def _looks_at_gradients() -> int:
    """The calls of `register_hook` and `retain_grad` since this was first asked."""
    if not hasattr(Tensor.register_hook, "calls"):
        for name in ("register_hook", "retain_grad"):
            setattr(Tensor, name, _counted(getattr(Tensor, name)))
    return sum(vars(own)["calls"] for own in (Tensor.register_hook, Tensor.retain_grad))


def _counted(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def counting(*arguments: Any, **options: Any) -> Any:
        vars(counting)["calls"] += 1
        return method(*arguments, **options)

    vars(counting)["calls"] = 0
    return counting


@torch.no_grad()
def _multiply(leaves: Sequence[Tensor], factor: float) -> list[Tensor]:
    """Multiply their gradients. Returns for each device whether any was not finite."""
    groups: dict[Any, list[Tensor]] = {}
    for gradient in (leaf.grad for leaf in leaves):
        if gradient is not None:
            values = gradient._values() if gradient.is_sparse else gradient
            groups.setdefault((values.device, values.dtype), []).append(values)
    found = []
    for (device, _), gradients in groups.items():
        found.append(torch.zeros((), dtype=torch.float32, device=device))
        by = torch.full_like(found[-1], factor)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found[-1], by)
    return found
