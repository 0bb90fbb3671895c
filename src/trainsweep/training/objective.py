"""The workload's loss as a module, with autocast inside it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainsweep.errors import InputError, Unsupported
from trainsweep.optimizations import amp
from trainsweep.plan.settings import Settings
from trainsweep.training.workload import Workload

DTYPES = {name: getattr(torch, dtype) for name, dtype in amp.DTYPES.items()}
_CLASS_LOSSES = (nn.functional.cross_entropy, nn.functional.nll_loss)


class Objective(nn.Module):
    """Enters autocast in `forward`, which is the only place that DataParallel's threads see.

    Those threads inherit whether autocast is on, but not its dtype: bf16 would turn into fp16.
    """

    def __init__(self, workload: Workload, settings: Settings, device: torch.device) -> None:
        super().__init__()
        self.model = workload.model
        self._loss = workload.loss
        self._amp = settings.amp
        self._device_type = device.type
        self._cache_casts = not settings.cuda_graph  # a cached cast would outlive its capture
        self.checks_precision = True
        self.dtypes: set[torch.dtype] = set()  # a set, so that replicas share it
        """The 16-bit types that the first pass computed in."""
        self.uneven_means: set[str] = set()
        """What the first pass took a mean over, where that was not the samples."""

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self._amp == "off":
            return contextlib.nullcontext()
        return torch.autocast(self._device_type, DTYPES[self._amp], cache_enabled=self._cache_casts)

    def forward(self, batch: Any, share: float | None = None) -> Tensor:
        """The mean loss. A replica is given its `share` of the batch, and returns that part."""
        with self.autocast():
            if self.checks_precision:
                loss = self._checked_loss(batch)
            else:
                loss = self._loss(self.model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(_not_a_scalar(loss))
        if share is not None:
            return loss.float().reshape(1) * share
        return loss.reshape(()) if loss.dim() else loss

    def _checked_loss(self, batch: Any) -> Tensor:
        with _FirstPassWatch() as watch:
            loss = self._loss(self.model, batch)
        self.uneven_means |= watch.uneven_means
        self.dtypes |= watch.seen & set(DTYPES.values())
        if self._amp != "off" and DTYPES[self._amp] not in watch.seen:
            seen = sorted(str(d).removeprefix("torch.") for d in watch.seen if d.is_floating_point)
            raise Unsupported(
                f"amp = {self._amp} has no effect: the forward pass computed in"
                f" {' and '.join(seen) or 'other types'} alone."
            )
        return loss


class _FirstPassWatch(TorchFunctionMode):
    """Notes the dtype of every result in this thread, and losses that weigh samples unequally."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[torch.dtype] = set()
        self.uneven_means: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor):
            self.seen.add(first.dtype)
        if func in _CLASS_LOSSES and kwargs and kwargs.get("reduction") == "mean":
            self._note_mean(args[1], kwargs)
        return result

    def _note_mean(self, targets: Tensor, options: dict[str, Any]) -> None:
        if not targets.is_floating_point():
            if options.get("weight") is not None:
                self.uneven_means.add("class weights")
            if (targets == options["ignore_index"]).any():
                self.uneven_means.add("the targets that are not ignored")


def _not_a_scalar(loss: object) -> str:
    if isinstance(loss, Tensor):
        return (
            f"loss returned a tensor of shape {tuple(loss.shape)}, not a scalar. Return the mean"
            " over the batch, as in loss.mean()."
        )
    remedy = "Return its .loss." if hasattr(loss, "loss") else "Return it without .item()."
    if not hasattr(loss, "loss") and not isinstance(loss, float):
        remedy = "Return the mean over the batch, and nothing else."
    return f"loss returned {type(loss).__name__}, not a scalar tensor. {remedy}"
