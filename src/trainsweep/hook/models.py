"""Applying settings to a program's models and optimizers, and reading those that it has itself."""

from __future__ import annotations

import sys
import weakref
from collections.abc import MutableMapping
from typing import Any, Callable

import torch

from trainsweep.hook.observer import Model, compiled_graphs

_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_FORMAT = torch.channels_last


class ModelSettings:
    def __init__(self, wanted: dict[str, Any]) -> None:
        self._wanted = wanted
        self.refusals: dict[str, str] = {}
        """Why a setting could not be applied, where that is known."""
        self.amp = "off"
        """The precision that a forward pass was seen to compute in."""
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def prepare_model(self, model: Model, module: Any) -> None:
        wanted = self._wanted
        if "tf32" in wanted:
            torch.set_float32_matmul_precision("high" if wanted["tf32"] else "highest")
        if "cudnn_benchmark" in wanted:
            torch.backends.cudnn.benchmark = wanted["cudnn_benchmark"]
        lays_out = (
            wanted.get("channels_last") and not is_channels_last([module]) and _lay_out(module)
        )
        weights = next(module.parameters())
        casts = wanted.get("amp") == "bf16" and weights.dtype == torch.float32
        compiles = wanted.get("compile") and not is_compiled(module)
        if lays_out or casts or compiles:
            device = weights.device.type if casts else None
            model.call = _wrapped(module, bool(lays_out), device, bool(compiles))

    def note_precision(self, run: Any, module: Any, arguments: Any, options: Any) -> Any:
        """Make a module's call, and note whether it computed in 16 bits under autocast."""
        result = run(module, *arguments, **options)
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor) and first.dtype in _NAMES and _autocasts(first):
            self.amp = _NAMES[first.dtype]
        return result

    def prepare_optimizer(self, optimizer: Any) -> None:
        if id(optimizer) in self.optimizers:
            return
        self.optimizers[id(optimizer)] = optimizer
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        fused = self._wanted.get("fused_optimizer")
        if fused and "fused" not in optimizer.defaults:
            self.refusals["fused_optimizer"] = f"{type(optimizer).__name__} has no fused form."
        elif fused and not all(map(_can_fuse, weights)):
            self.refusals["fused_optimizer"] = "It has sparse gradients or complex weights."
        elif fused is not None and is_fused([optimizer]) != fused:
            if not fused and hasattr(optimizer, "grad_scale"):
                self.refusals["fused_optimizer"] = "Its loss scaling relies on the fused form."
                return
            for group in optimizer.param_groups:
                group["fused"], group["foreach"] = fused or None, None
            vars(optimizer).pop("_step_supports_amp_scaling", None)
        if fused or self._wanted.get("channels_last"):
            for weight in weights:
                _match_state(optimizer.state.get(weight, {}), weight, is_fused([optimizer]))


def _autocasts(result: torch.Tensor) -> bool:
    try:
        return torch.is_autocast_enabled(result.device.type)
    except TypeError:  # before torch 2.4
        return torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()


def _is_within_autocast() -> bool:
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return depth > 1


def _can_fuse(weight: torch.Tensor) -> bool:
    return weight.is_floating_point() and not (weight.grad is not None and weight.grad.is_sparse)


def _match_state(state: dict[str, Any], weight: torch.Tensor, fused: bool) -> None:
    """Lay out a resumed optimizer's state as its weight, which fused kernels take for granted."""
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            continue
        if name == "step" and fused:
            state[name] = value.to(weight.device, torch.float32)
        elif value.shape == weight.shape and value.stride() != weight.stride():
            state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def _lay_out(module: Any) -> bool:
    """Make a module's weights channels-last. Returns whether it has any that this concerns."""
    tensors = [*module.parameters(), *module.buffers()]
    images = [t for t in tensors if not torch.nn.parameter.is_lazy(t) and t.dim() == 4]
    with torch.inference_mode(False):  # the first call may be a validation's
        for tensor in images:
            tensor.data = tensor.data.to(memory_format=_FORMAT)
            if tensor.grad is not None:
                tensor.grad = tensor.grad.to(memory_format=_FORMAT)
    return bool(images)


def _wrapped(module: Any, lays_out: bool, casts_on: str | None, compiles: bool) -> Any:
    """A call of the module whose results the program cannot tell from its own."""
    compiled = torch.compile(module._call_impl) if compiles else None

    def to_input(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous(memory_format=_FORMAT) if tensor.dim() == 4 else tensor

    def to_result(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.float() if casts_on and tensor.dtype == torch.bfloat16 else tensor
        return tensor.contiguous() if lays_out and tensor.dim() == 4 else tensor

    def call(own: Any, /, *arguments: Any, **options: Any) -> Any:
        run = compiled or own._wrapped_call_impl
        if lays_out:
            arguments, options = _map(arguments, to_input, False), _map(options, to_input, False)
        if casts_on is None or _is_within_autocast():  # the program's own word stands, on or off
            return _map(run(*arguments, **options), to_result, True)
        with torch.autocast(casts_on, torch.bfloat16):
            result = run(*arguments, **options)
        return _map(result, to_result, True)

    return call


def _map(value: Any, change: Callable[[torch.Tensor], torch.Tensor], deep: bool) -> Any:
    """Change a container's tensors. Unless `deep`, those in containers within it stay."""
    if isinstance(value, torch.Tensor):
        return change(value)

    def inner(item: Any) -> Any:
        return _map(item, change, deep) if deep or isinstance(item, torch.Tensor) else item

    if type(value) in (tuple, list):
        return type(value)(map(inner, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(inner, value))
    if isinstance(value, MutableMapping):
        for key, item in list(value.items()):
            value[key] = inner(item)
    return value


def is_fused(optimizers: list[Any]) -> bool:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return bool(groups) and all(group.get("fused") for group in groups)


def is_channels_last(modules: list[Any]) -> bool:
    """Whether their weights are. A 1 × 1 kernel or a single channel fits both layouts."""
    weights = [p for module in modules for p in module.parameters() if _has_rank(p, 4)]
    laid_out = [w.stride(1) == 1 for w in weights if w.shape[1] > 1 and w.shape[2:].numel() > 1]
    return bool(laid_out) and all(laid_out)


def has_convolutions(modules: list[Any]) -> bool:
    return any(_has_rank(p, 4) for module in modules for p in module.parameters())


def _has_rank(weight: torch.Tensor, rank: int) -> bool:
    return not torch.nn.parameter.is_lazy(weight) and weight.dim() == rank


def is_compiled(module: Any) -> bool:
    return any(
        hasattr(part, "_orig_mod") or getattr(part, "_compiled_call_impl", None)
        for part in module.modules()
    )


def compile_seconds() -> float | None:
    if not compiled_graphs():
        return None
    spent: dict[str, float] = getattr(
        sys.modules["torch._dynamo.utils"], "calculate_time_spent", dict
    )()
    return spent.get("total_wall_time")


def allows_tf32() -> dict[str, bool]:
    cudnn: Any = torch.backends.cudnn
    try:
        precisions = torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision
        allowed = [precision == "tf32" for precision in precisions]
    except AttributeError:  # before torch 2.9
        allowed = [torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32]
    return {"tf32_matmul": allowed[0], "tf32_convolution": allowed[1]}
