"""The callbacks of a run that is the user's own, and goes on whatever happens."""

from __future__ import annotations

import contextlib
import json
import sys

from trainsweep.hook.applying import LOOK_STEPS, SettingsCallback
from trainsweep.hook.link import STEPS_TO_KNOW, rank
from trainsweep.hook.observer import Observer
from trainsweep.optimizations.records import waste_in
from trainsweep.runtime.machine import memory_in_use

_SECONDS_BETWEEN_MEMORY = 0.35


class _RealRunCallback(SettingsCallback):
    _next_memory = 0.0

    def settled(self) -> None:
        evidence = self.run.evidence()
        send = self.link.send_large if waste_in(evidence) else self.link.send
        send("settled", settings=self.run.in_use(), evidence=evidence)

    def now_and_then(self) -> None:
        if self.observer.steps and (now := self.observer.phases.now) > self._next_memory:
            self._next_memory = now + _SECONDS_BETWEEN_MEMORY
            self.link.send("memory", seconds=now, used=memory_in_use())


class WatchCallback(_RealRunCallback):
    looks = True
    _next_evidence = 0.0

    def is_warm_up(self) -> bool:
        return False

    def after_step(self) -> None:
        seen = self.observer
        if seen.steps <= STEPS_TO_KNOW:
            super().after_step()
            if seen.steps == 1 and self.run.on_gpu:
                self.link.send("gpu")
        elif seen.updates and seen.steps >= LOOK_STEPS:
            is_odd = seen.replays or seen.driven or seen.has_loose_ends or seen.counts_closures
            seen.steady = seen.steady if is_odd else seen.thread

    def now_and_then(self) -> None:
        super().now_and_then()
        if self.observer.steps > STEPS_TO_KNOW and self.run.seconds > self._next_evidence:
            self._next_evidence = 2 * self.run.seconds + 1
            self.settled()
        records = [record for record in self.observer.loaders.records.values() if record.batches]
        names = "place", "settings", "trains", "batches", "wait_seconds", "first", "last"
        if records:
            loaders = [{name: getattr(record, name) for name in names} for record in records]
            send = self.link.send if len(loaders) < 8 else self.link.send_large
            send("loaders", loaders=loaders)

    def at_exit(self) -> None:
        self._next_evidence = 0.0
        self.now_and_then()
        if self.observer.steps:
            self.link.send("ticks", rank=rank(), ticks=[self.observer.stamp("end")[0]])


class TrainCallback(_RealRunCallback):
    """It says what was and was not applied."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._applied: list[str] = []
        self._notes_said = 0

    def settled(self) -> None:
        super().settled()
        unapplied, wanted = self.run.unapplied(), self.run.wanted
        self._applied = [key for key in wanted if key not in unapplied]
        if self._applied:
            _say(f"applied {', '.join(f'{k} = {json.dumps(wanted[k])}' for k in self._applied)}.")
        for reason in unapplied.values():
            _say(f"warning: {reason}")

    def now_and_then(self) -> None:
        super().now_and_then()
        for key in [key for key in self._applied if key in self.run.refusals]:
            self._applied.remove(key)
            _say(f"warning: {key} is off from here on. {self.run.refusals[key]}")

        for note in self.run.notes[self._notes_said :]:
            _say(f"warning: {note}")
        self._notes_said = len(self.run.notes)

    at_exit = now_and_then

    def fail(self, error: Exception) -> None:
        super().fail(error)
        _say(f"warning: the hook stopped ({error}), and applies no more settings.")


def _say(text: str) -> None:
    if not rank():
        with contextlib.suppress(OSError, ValueError):
            print(f"trainsweep: {text}", file=sys.stderr, flush=True)
