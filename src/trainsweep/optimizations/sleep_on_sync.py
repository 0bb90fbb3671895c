"""Sleeping while waiting for the GPU, in place of spinning.

A workload's loop waits in `training/pacing.py`. A script waits wherever it reads a value, so there
the GPU's context is told to sleep.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainsweep.optimizations.base import Call, Optimization
from trainsweep.optimizations.records import Edit, Move, Script, Situation
from trainsweep.optimizations.run import Run


class SleepOnSync(Optimization):
    setting = "sleep_on_sync"
    needs_cuda = (True,)
    is_flag = False
    idle_cause = "the driver did not accept it"

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        yield Move([{cls.setting: True}])

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        code = (
            'import ctypes\ndriver = ctypes.CDLL("libcuda.so.1")\n'
            f"driver.cuDevicePrimaryCtxSetFlags_v2(torch.cuda.current_device(), {4 * value})"
        )
        return [Edit("setup", code=code + "  # blocking sync" * value)]

    def on_model(self, run: Run, model: Any, call: Call) -> Call:
        from trainsweep.runtime import driver

        if run.is_script and (weight := next(model.parameters())).is_cuda:
            driver.sleep_on_sync(weight.device.index, self.value)
        return call

    def in_effect(self, run: Run) -> bool:
        from trainsweep.runtime import driver

        if run.is_script:
            return run.on_gpu and driver.sleeps_on_sync(run.device.index)
        return run.pacer is not None and run.pacer.sleeps
