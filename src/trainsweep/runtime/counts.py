"""Counts of what a step does, which have no noise: operators, FLOPs and waits for the GPU."""

from __future__ import annotations

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode


def _attention_forward(*shapes: Any, **_: Any) -> int:
    return int(flop_counter.sdpa_flop_count(*shapes[:3]))


def _attention_backward(*shapes: Any, **_: Any) -> int:
    """Without the scores that its kernel computes again, as a model's FLOPs are counted."""
    return 2 * _attention_forward(*shapes[1:])


def _convolution_backward(*shapes: Any, **_: Any) -> int:
    """Each gradient costs what the forward pass does."""
    (gradient, given, weight), is_transposed, wanted = shapes[:3], shapes[7], shapes[10]
    places = given if is_transposed else gradient
    return int(2 * places[0] * math.prod(places[2:]) * math.prod(weight) * sum(wanted[:2]))


# Arithmetic that may matter, and has no formula. So may any operator that is not torch's own.
_UNCOUNTED = re.compile(
    r"rnn|lstm$|gru$|attention|transformer|sparse.*mm|trilinear|cdist|fft|addbmm"
)
_NO_ARITHMETIC = ("profiler", "prim", "c10d", "_c10d_functional", "image")
_FORMULAS = {  # torch knows only CUDA's attention, and overlooks a convolution's groups
    torch.ops.aten.convolution_backward: _convolution_backward,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_forward,
    **{
        getattr(torch.ops.aten, name): _attention_backward
        for kernel in (
            "flash_attention_for_cpu",
            "flash_attention",
            "efficient_attention",
            "cudnn_attention",
        )
        if hasattr(torch.ops.aten, name := f"_scaled_dot_product_{kernel}_backward")
    },
}


@contextlib.contextmanager
def noting_waits(note: Callable[[], None]) -> Iterator[None]:
    """Call `note` whenever the host waits for the GPU, from the call that waits."""
    synchronize, mode = torch.cuda.synchronize, torch.cuda.get_sync_debug_mode()
    show = warnings.showwarning

    def shown(message: Any, *rest: Any, **named: Any) -> None:
        if "called a synchronizing" in str(message):
            note()
        elif "Synchronization debug mode" not in str(message):
            show(message, *rest, **named)

    def noted(*arguments: Any, **options: Any) -> None:
        note()
        synchronize(*arguments, **options)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*called a synchronizing")
        warnings.showwarning, torch.cuda.synchronize = shown, noted
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize = synchronize


class Counts(TorchDispatchMode):
    """Counts while it is entered, apart from the times at which `is_paused` says so."""

    def __init__(self, *, on_gpu: bool, is_paused: Callable[[], bool] = bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_gpu, self._is_paused = on_gpu, is_paused
        self._operators = self._flops = self._waits = 0
        self._is_complete = True
        own = {op: flop_counter.shape_wrapper(count) for op, count in _FORMULAS.items()}
        self._formulas = {**flop_counter.flop_registry, **own}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace not in ("profiler", "prim") and not self._is_paused():
            self._operators += 1
            if formula := self._formulas.get(func.overloadpacket):
                try:
                    self._flops += formula(*args, **(kwargs or {}), out_val=result)
                except Exception:
                    self._is_complete = False
            elif func.namespace not in _NO_ARITHMETIC:
                is_missed = func.namespace != "aten" or _UNCOUNTED.search(
                    func.overloadpacket.__name__
                )
                self._is_complete = self._is_complete and not is_missed
        return result

    @property
    def flops(self) -> int | None:
        """None if an operator that may matter could not be counted."""
        return self._flops if self._is_complete else None

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        def note_wait() -> None:
            self._waits += not self._is_paused()

        with noting_waits(note_wait) if self._on_gpu else contextlib.nullcontext(), self:
            yield

    def readings(self) -> dict[str, int | None]:
        return {
            "operators_per_step": self._operators,
            "flops_per_step": self._flops,
            "waits_per_step": self._waits if self._on_gpu else None,
        }
