"""Fusing an optimizer's update without changing what it computes or saves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def can_fuse(optimizer: Any) -> bool:
    """Whether a fused kernel would make the coming update right. It checks none of this itself."""
    has_state = set()
    for group in optimizer.param_groups:
        if group.get("differentiable"):
            return False
        for weight in group["params"]:
            if (gradient := weight.grad) is None:
                continue
            if gradient.is_sparse or not weight.is_floating_point():
                return False
            if not (weight.is_contiguous() and gradient.is_contiguous()) and not (
                _is_dense(weight) and gradient.stride() == weight.stride()
            ):
                return False
            has_state.add(bool(optimizer.state.get(weight)))
    return len(has_state) < 2  # fused SGD takes a step as the first for all weights, or for none


def _is_dense(weight: torch.Tensor) -> bool:
    return torch.empty_like(weight, device="meta").stride() == weight.stride()


def prepare_state(optimizer: Any) -> None:
    """Lay out the state that was loaded, or made by unfused steps, as fused kernels expect it."""
    for weight, state in optimizer.state.items():
        for name, value in state.items() if isinstance(weight, torch.Tensor) else ():
            if not isinstance(value, torch.Tensor):
                continue
            if name == "step":
                state[name] = value.to(weight.device, torch.float32)
            elif value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def hide_flags(optimizer: Any, flags: Sequence[str]) -> None:
    """Make it save a state as it would without these flags, and keep them when it loads one."""

    def as_saved(_: Any, saved: dict[str, Any]) -> None:
        for group in saved["param_groups"]:
            group.update({flag: None if flag == "fused" else False for flag in flags})
        if not any(g.get("fused") or g.get("capturable") for g in saved["param_groups"]):
            saved["state"] = {
                key: {**own, "step": own["step"].cpu()} if torch.is_tensor(own.get("step")) else own
                for key, own in saved["state"].items()
            }

    def as_loaded(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
        groups = [{**group, **dict.fromkeys(flags, True)} for group in saved["param_groups"]]
        return {**saved, "param_groups": groups}

    optimizer.register_state_dict_post_hook(as_saved)
    if flags:
        optimizer.register_load_state_dict_pre_hook(as_loaded)
        optimizer.register_load_state_dict_post_hook(prepare_state)
