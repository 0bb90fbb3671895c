"""The hook's part in a profile: a look at the lines, the timed steps, and then the operators.

torch.profiler comes last, since it leaves CUPTI attached, which slows every later CUDA call.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections import Counter
from functools import wraps
from typing import Any

import torch

from trainsweep.hook import sampler
from trainsweep.hook.link import STEPS_TO_KNOW, TRACE_FILE, rank
from trainsweep.hook.observer import Observer
from trainsweep.hook.operators import BUILT_AT, LineLook, OperatorLook
from trainsweep.hook.trials import TrialCallback
from trainsweep.runtime.counts import noting_waits
from trainsweep.runtime.machine import compiled_graphs
from trainsweep.runtime.places import Place, users_line

_MOST_STEPS, _MOST_SECONDS = 3, 0.5  # of each look
_SET_PTRACER, _ANY_PROCESS = 0x59616D61, ctypes.c_ulong(-1)


class ProfileCallback(TrialCallback):
    looks = True

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._look: OperatorLook | LineLook | None = None
        self._found: dict[str, Any] = {}
        self._since = 0, 0.0
        self._is_asked = self._has_begun = False
        self._free_steps: int | None = None
        self._waits: Counter[tuple[Place | None, str | None]] = Counter()
        self._validating: set[Place | None] = set()
        self._noting = contextlib.ExitStack()
        note_where_modules_are_built()
        if observer.config.options.get("own_sampler"):
            sampler.start(self.link.folder, lambda: observer.thread)
        else:  # many systems let only a process's ancestors read it
            ctypes.CDLL(None).prctl(_SET_PTRACER, _ANY_PROCESS, 0, 0, 0)

    def in_validation(self, tracked: Any) -> None:
        super().in_validation(tracked)
        self._validating.add(users_line())

    def after_step(self) -> None:
        super().after_step()
        seen, look = self.observer, self._look
        steps = seen.steps - self._since[0]
        is_filled = self._filling is None or self._filling.is_over
        if not self._has_begun and seen.steps >= STEPS_TO_KNOW and is_filled:
            self._has_begun = True
            if compiled_graphs():
                self._go_on_freely()
            else:
                self._begin(LineLook(seen))
        elif look and (steps >= _MOST_STEPS or seen.phases.now - self._since[1] > _MOST_SECONDS):
            self._look = seen.nested = None
            self._found.update(look.stop(steps))
            if isinstance(look, OperatorLook):
                self.finish()
            else:
                self._go_on_freely()
        elif self._is_asked and self._has_begun and not look and self._free_steps is None:
            self._end_free_steps()
            traces = seen.config.options["trace"] and not rank()
            self._begin(OperatorLook(seen, str(self.link.folder / TRACE_FILE) if traces else None))

    def asked_to_finish(self) -> None:
        self._is_asked = True

    def _begin(self, look: OperatorLook | LineLook) -> None:
        seen = self.observer
        look.start()
        seen.phases.switch(seen.phases.current)
        self._look, self._since = look, (seen.steps, seen.phases.now)
        seen.nested = None if compiled_graphs() else look.nested

    def _go_on_freely(self) -> None:
        seen = self.observer
        self._since = seen.steps, 0.0
        if seen.ticks.gpu is not None:
            self._noting.enter_context(noting_waits(self._note_wait))
        self.link.send("free", steps=seen.steps)
        self._is_asked = self.link.is_asked_to_finish()

    def _note_wait(self) -> None:
        seen, cause = self.observer, None
        if seen.scaled is not None and not seen.stepping:
            fuses = "fused" in getattr(seen.scaled, "defaults", ())
            cause = "scaler" if fuses else "scaler_cannot_fuse"
        self._waits[users_line(), cause] += 1

    def _end_free_steps(self) -> None:
        self._noting.close()
        if self._free_steps is None:
            self._free_steps = self.observer.steps - self._since[0]

    def answer(self) -> dict[str, Any]:
        seen = self.observer
        waits, steps = list(self._waits.items()), self._free_steps or 1
        threads = {thread.ident: thread.name for thread in threading.enumerate()}
        return {
            **self._found,
            "waits": [[place, count / steps, cause] for (place, cause), count in waits],
            "validating": list(filter(None, self._validating)),
            "thread": threads.get(seen.thread),
            "workers": [
                pid for r in seen.loaders.records.values() if r.trains for pid in r.workers
            ],
            "other_workers": [
                pid for r in seen.loaders.records.values() if not r.trains for pid in r.workers
            ],
        }

    def finish(self) -> None:
        self._end_free_steps()  # reading the losses waits for the GPU too
        self.run.may_read_samples = not self.observer.driven
        super().finish()


def note_where_modules_are_built() -> None:
    build = torch.nn.Module.__init__
    if hasattr(build, "__wrapped__"):  # a forked child has it already
        return

    @wraps(build)
    def built(module: Any, /, *arguments: Any, **options: Any) -> None:
        build(module, *arguments, **options)
        vars(module)[BUILT_AT] = users_line(builder_of=module)

    torch.nn.Module.__init__ = built  # type: ignore[assignment,method-assign]
