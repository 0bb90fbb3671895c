"""Taking the tiniest floats as zero. Many CPUs compute with them tens of times more slowly."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from trainsweep.errors import Unsupported
from trainsweep.optimizations.base import Switch
from trainsweep.optimizations.records import Edit, Move, Script, Situation
from trainsweep.optimizations.run import Run

_FOR_EACH_THREAD = 2**15  # torch gives a thread no fewer elements


class FlushDenormal(Switch):
    setting = "flush_denormal"
    idle_cause = "this CPU, or some of torch's threads, cannot flush"

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        if not at.gpus:
            yield Move([{cls.setting: True}])

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        where = "# Put this one right after `import torch`: it does not reach threads that exist."
        return [Edit("setup", code=f"{where}\ntorch.set_flush_denormal({value})")]

    def detect(self, run: Run) -> bool:
        if run.on_gpu:
            raise Unsupported("it acts on the CPU, and the model is on a GPU")
        return True

    def on_start(self, run: Run) -> None:
        if self.value or self._left_on or run.is_script:
            super().on_start(run)
        elif not run.is_real and self.in_effect(run):
            run.notes.append(f"The workload turns {self.setting} on by itself, for every case.")

    def is_on(self) -> bool:
        import torch

        size = torch.get_num_threads() * _FOR_EACH_THREAD
        tiniest = torch.ones(size, dtype=torch.int32, device="cpu").view(torch.float32)
        return not (tiniest * 2).view(torch.int32).any()

    def turn(self, on: bool) -> None:
        """Torch's call reaches only this thread, so OpenMP's are then given the same mode."""
        import torch

        if on == self.is_on():
            return
        torch.set_flush_denormal(on)
        with contextlib.suppress(AttributeError):  # without OpenMP, `is_on` tells how it went
            library, mode = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            library.fegetenv(mode)
            library.GOMP_parallel(library.fesetenv, mode, torch.get_num_threads(), 0)
