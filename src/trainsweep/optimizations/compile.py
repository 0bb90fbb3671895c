"""torch.compile, for a script's models or for a workload's model and loss."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from trainsweep.errors import Unsupported
from trainsweep.optimizations.base import Call, Optimization
from trainsweep.optimizations.records import Edit, Move, Script, Situation, Stage
from trainsweep.optimizations.run import Run


class Compile(Optimization):
    setting = "compile"
    helps = ("device", "forward", "backward")
    needs_capability: ClassVar[Mapping[Any, int]] = {True: 7}  # Triton's floor
    first_trial_seconds = 20.0
    not_for_scripts = (False,)
    idle_cause = "it found nothing to compile, or is switched off"
    _is_paused = False

    def __init__(self, value: Any) -> None:
        from trainsweep.runtime.machine import compiled_graphs

        super().__init__(value)
        self._earlier_graphs = compiled_graphs()
        """Those of other trainings in this process."""

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        yield Move([{cls.setting: True}], stage=Stage.SLOW_TO_START)

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        # TrainingArguments(torch_compile=True) would also turn TF32 on.
        return [Edit("setup", code="model.compile()" if value else "# Do not compile the model.")]

    def detect(self, run: Run) -> bool:
        """Inductor builds C++ for a CPU, and Triton builds its launchers in C."""
        variable, usual = ("CC", ("gcc", "clang")) if run.on_gpu else ("CXX", ("g++", "clang++"))
        names = [os.environ[variable]] if os.environ.get(variable) else usual
        if not any(map(shutil.which, names)):
            raise Unsupported(f"it needs a compiler, and this machine has no {names[0]}")
        return True

    def on_model(self, run: Run, model: Any, call: Call) -> Call:
        is_done = run.is_script and any(map(_is_compiled, model.modules()))
        if not self.value or is_done or not run.applies(self):
            return call
        import torch
        import torch._functorch.config
        import torch._inductor.config

        torch._inductor.config.fallback_random = True  # or dropout would get other numbers
        if run.is_script and "cuda_graph" in run.wanted:  # whose capture retains the graph
            torch._functorch.config.donated_buffer = False
        if not run.is_script:  # past its limit of variants, it would go on eagerly, unreported
            torch._dynamo.config.fail_on_recompile_limit_hit = True
        compiled = torch.compile(model._call_impl if run.is_script else model)
        is_checked = run.is_script

        def compiling(own: Any, /, *arguments: Any, **options: Any) -> Any:
            nonlocal is_checked
            if is_checked and not self._is_paused:
                return compiled(*arguments, **options)
            is_checked = True  # the checks of a workload's first pass must see the model itself
            return call(own, *arguments, **options)

        return compiling

    @contextlib.contextmanager
    def on_odd_batch(self, run: Run) -> Iterator[None]:
        """A short last batch is not worth a second compilation."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def in_effect(self, run: Run) -> bool:
        from trainsweep.runtime.machine import compiled_graphs

        return compiled_graphs() > (0 if self.value else self._earlier_graphs)


def _is_compiled(module: Any) -> bool:
    return hasattr(module, "_orig_mod") or bool(getattr(module, "_compiled_call_impl", None))
