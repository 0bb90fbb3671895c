"""The callbacks of a run that trainsweep follows, and ends once it has seen enough."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from trainsweep.hook import facts, phases
from trainsweep.hook.applying import SettingsCallback
from trainsweep.hook.filling import Filling
from trainsweep.hook.link import COUNTED_STEP, MOST_SKIPS, STEPS_TO_KNOW, rank
from trainsweep.hook.observer import Observer
from trainsweep.hook.switched_off import SwitchedOff
from trainsweep.optimizations.remover import CacheOfWork
from trainsweep.runtime.machine import compiled_graphs, device_facts

_SLOW_STEP_SECONDS, _LONGEST_WAIT_SECONDS = 0.7, 0.3


class TrialCallback(SettingsCallback):
    """It reports the training's settings, and its closing readings when asked to finish."""

    is_trial = True

    def __init__(self, observer: Observer, wanted: dict[str, Any] | None = None) -> None:
        super().__init__(observer, wanted)
        self._finished = self._lacks_loader = False
        self._progress = 0
        self._step_end = math.inf
        caches = [each for each in self.run.chosen if isinstance(each, CacheOfWork) and each.value]
        is_timed = caches and not self.compares_steps
        self._filling = Filling(observer, self.run, caches) if is_timed else None

    def keys_to_read(self, sampler: Any, keys: Any) -> Any:
        return self._filling.keys(sampler, keys) if self._filling else keys

    def after_step(self) -> None:
        super().after_step()
        if self._filling is not None:
            self._filling.after_step()

    def ask_if_slow(self) -> None:
        """After a slow step, ask whether another is needed. That takes milliseconds."""
        seen = self.observer
        is_slow = seen.phases.now - self._step_end > _SLOW_STEP_SECONDS
        self._step_end = seen.phases.now
        if is_slow and seen.steps > STEPS_TO_KNOW:
            self.link.ask("slow_step", _LONGEST_WAIT_SECONDS)
            self.now_and_then()

    def settled(self) -> None:
        seen = self.observer
        self._lacks_loader = seen.feeding is None
        if (device := facts.device_of(seen)).type == "cuda":
            seen.ticks.gpu = device
        self.link.send_large(
            "settled",
            rank=rank(),
            settings=self.run.in_use(),
            unapplied=self.run.unapplied(),
            loader=seen.feeding and facts.loader_facts(seen.feeding, self.run.stand_in),
            **facts.program_facts(seen),
            **device_facts(device),
        )

    def now_and_then(self) -> None:
        seen = self.observer
        self._send_progress()
        if self._lacks_loader and seen.feeding:  # its first steps were on a batch of its own
            self.settled()
        if seen.steps >= STEPS_TO_KNOW and self.link.is_asked_to_finish():
            self.asked_to_finish()

    def after_skip(self) -> None:
        if MOST_SKIPS in self.observer.skips.values():
            self.link.send("overflow")

    def at_exit(self) -> None:
        self._send_progress()
        if self.observer.steps >= STEPS_TO_KNOW:
            self.finish()

    def _send_progress(self) -> None:
        seen = self.observer
        if seen.progress != self._progress:
            self._progress = seen.progress
            self.link.send("progress", steps=seen.steps + seen.uncounted_steps)

    def asked_to_finish(self) -> None:
        self.finish()

    def finish(self) -> None:
        if not self._finished:
            self._finished, seen = True, self.observer
            readings = facts.closing_readings(seen, is_scaled=self.run.scales_loss)
            files = facts.program_facts(seen)["files"]
            self.link.send_large(
                "finished",
                epochs=self.run.epochs,
                filling_seconds=self._filling and self._filling.seconds_per_sample,
                readings=readings,
                unapplied=self.run.unapplied(),
                files=files,
                notes=[*([self._filling.note()] if self._filling else []), *self.run.notes],
                evidence=self.run.evidence(),
                **self.answer(),
            )

    def answer(self) -> dict[str, Any]:
        return {}


class DescribeCallback(TrialCallback):
    looks = True

    def after_step(self) -> None:
        super().after_step()
        self.ask_if_slow()

    def finish(self) -> None:
        self.run.may_read_samples = True
        super().finish()


class TimingCallback(TrialCallback):
    """It also counts what one step of the warm-up does."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._counts_of: Any = None
        self._counting = contextlib.ExitStack()
        self._switched_off: SwitchedOff | None = None

    def after_step(self) -> None:
        super().after_step()
        if self.observer.steps == 1 and (call := self.observer.config.options.get("without")):
            self._switched_off = SwitchedOff(*call)
        if self.observer.steps <= COUNTED_STEP:
            self._count_if_due()
        self.ask_if_slow()

    def restart_step(self) -> None:
        super().restart_step()
        self._count_if_due()

    def _count_if_due(self) -> None:
        seen = self.observer
        self._counting.close()
        if seen.steps == COUNTED_STEP - 1 and not compiled_graphs():  # counting runs it uncompiled
            with contextlib.suppress(Exception):
                from trainsweep.runtime.counts import Counts

                counts = Counts(on_gpu=seen.ticks.gpu is not None, is_paused=self._is_no_step)
                self._counting.enter_context(counts.counting())
                self._counts_of = counts

    def _is_no_step(self) -> bool:
        clock = self.observer.phases
        return clock.validating or clock.current in (phases.UNDECIDED, phases.CHECKPOINT)

    def answer(self) -> dict[str, Any]:
        seen = self.observer  # what a replay runs cannot be counted
        counted = self._counts_of is not None and seen.steps >= COUNTED_STEP
        counted = counted and not seen.has_graphs
        return {
            "counts": self._counts_of.readings() if counted else {},
            # That step filled a cache, which the timed ones only read.
            "flops": self._counts_of.flops if counted and not self._filling else None,
            "calls_left_out": self._switched_off and self._switched_off.calls,
        }
