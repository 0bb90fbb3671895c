"""Counts of what a step does, which have no noise: operators, FLOPs and waits for the GPU."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode


def _attention_forward(*shapes: Any, **_: Any) -> int:
    return int(flop_counter.sdpa_flop_count(*shapes[:3]))


def _attention_backward(*shapes: Any, **_: Any) -> int:
    return int(flop_counter.sdpa_backward_flop_count(*shapes[:4]))


ATTENTION_ON_CPU = {  # torch knows only the CUDA kernels
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_forward,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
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
        own = {op: flop_counter.shape_wrapper(count) for op, count in ATTENTION_ON_CPU.items()}
        self._formulas = {**flop_counter.flop_registry, **own}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace not in ("profiler", "prim") and not self._is_paused():
            self._operators += 1
            if formula := self._formulas.get(func.overloadpacket):
                with contextlib.suppress(Exception):
                    self._flops += formula(*args, **(kwargs or {}), out_val=result)
        return result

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
